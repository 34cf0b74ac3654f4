import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tensorlink._channel import OBSTACLE

from . import messages
from .checker import MEMORY_ALLOWANCE, History, leaks
from .cluster import Footprint
from .journal import Event, read_journals
from .memory import ENVIRONMENT

KEY, SENDER, RECEIVER = "values/w1", "w0.1", "w1.1"


def soak(*arguments):
    command = [sys.executable, "-m", "tests.soak", "--calm-messages", "0", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(150)
def test_a_short_soak_passes():
    run = soak("--seed", "1", "--harmless-faults", "6", "--faults", "16", "--messages", "1000", "--time-limit", "120")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "1 server cut, 1 server resets, 2 worker cut, 2 worker resets" in run.stdout
    assert re.search(r"network: [1-9][\d,]* resets, [1-9] cuts", run.stdout)
    assert "1 server freeze, 1 server kill, 1 worker cut, 3 worker freeze, 4 worker kill" in run.stdout
    assert "2 worker no memory, 1 worker resets, 1 worker restart, 2 worker signals" in run.stdout
    assert "cut short: 0 calls" not in run.stdout
    assert re.search(r"one to many: [1-9][\d,]* shared jobs, [1-9][\d,]* published", run.stdout)
    assert re.search(r"acknowledged: [1-9][\d,]* jobs", run.stdout)
    assert "transports: shm, zmq\n" in run.stdout
    assert re.search(r"remote calls: [1-9][\d,]* results, [1-9][\d,]* backward", run.stdout)
    for kind in [] if OBSTACLE else ["values", "gradients", "calls"]:
        unlocked = re.search(rf"([\d,]+) of [\d,]+ frames in rallies of {kind}", run.stdout)[1]
        assert int(unlocked.replace(",", "")) > 50, run.stdout


@pytest.mark.slow
def test_a_violation_fails_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path.parent))
    run = soak("--time-limit", "0")
    assert run.returncode == 1
    assert "stalled: the run reached its time limit" in run.stdout


def stream(*arrivals, receiver=RECEIVER):
    """Number n of five is sent at second 10n. The arrivals come a second after their sends, or after each other."""
    events, now = [Event("sent", SENDER, 10 * number, KEY, SENDER, number) for number in range(5)], 0
    for number in arrivals:
        now = max(now, 10 * number) + 1
        events.append(Event("received", receiver, now, KEY, SENDER, number))
    return events


def found(*events):
    return [violation.kind for violation in History(events).violations(limit=2)]


FAULT = Event("frozen", "w5.1", -1)


def told(role, when, key=KEY):
    return Event(f"{role} told", SENDER if role == "sender" else RECEIVER, when, key)


def test_a_clean_stream_has_no_violation():
    assert found(*stream(0, 1, 2, 3, 4)) == []


@pytest.mark.parametrize("damage", ["data", "weights", "number", "key"])
def test_a_corrupt_message_is_flagged(damage):
    rng = random.Random(0)
    message = next(m for _ in range(99) if len((m := messages.make(KEY, SENDER, 3, rng))["data"]))
    assert messages.is_intact(KEY, message)
    if damage == "number":
        message["number"] += 1
    elif damage != "key":
        message[damage].view(torch.uint8)[-1] ^= 1
    assert not messages.is_intact("values/w2" if damage == "key" else KEY, message)
    assert found(*stream(0, 1, 2, 3, 4), Event("corrupt", RECEIVER, 50, KEY, SENDER, 3)) == ["corrupt"]


def test_a_duplicate_is_flagged_even_at_the_next_receiver():
    assert found(*stream(0, 1, 1, 2, 3, 4)) == ["duplicated"]
    assert found(*stream(0, 1, 2, 3, 4), Event("received", "w1.2", 50, KEY, SENDER, 4)) == ["duplicated"]


def test_a_reordered_message_is_flagged():
    assert found(*stream(0, 2, 1, 3, 4)) == ["reordered"]


def test_a_gap_needs_an_error_at_both_ends():
    gap = [FAULT, *stream(0, 1, 3, 4)]
    assert found(*gap) == ["silently lost"] * 2
    assert found(*gap, told("sender", 25)) == ["silently lost"]
    assert found(*gap, told("receiver", 25)) == ["silently lost"]
    assert found(*gap, told("sender", 25), told("receiver", 25)) == []


@pytest.mark.parametrize("error", [told("sender", 15), told("sender", 35), told("sender", 25, "values/w2")])
def test_an_unrelated_error_excuses_nothing(error):
    assert found(FAULT, *stream(0, 1, 3, 4), told("receiver", 25), error) == ["silently lost"]


def test_the_last_messages_may_be_lost_only_with_their_sender_or_an_error():
    tail = [FAULT, *stream(0, 1, 2), Event("closed", RECEIVER, 50)]
    assert found(*tail) == ["silently lost"]
    assert found(*tail, Event("killed", "w2.1", 45)) == ["silently lost"]
    assert found(*tail, Event("killed", SENDER, 45)) == []
    assert found(*tail, Event("close told", SENDER, 45, detail=f"messages sent on {KEY!r} may never")) == []


def test_a_killed_receiver_excuses_only_the_message_in_its_hands():
    def resumed_at(number):
        later = [Event("received", "w1.2", 10 * n + 1, KEY, SENDER, n) for n in range(number, 5)]
        return found(*stream(0), Event("killed", RECEIVER, 11), *later)

    assert resumed_at(2) == []
    assert resumed_at(3) == ["silently lost"]


def test_an_interrupted_send_may_arrive_or_not_but_never_twice():
    def with_number_2_interrupted(*arrivals):
        events = stream(*arrivals)
        events[2] = events[2]._replace(kind="maybe sent")
        return found(*events)

    assert with_number_2_interrupted(0, 1, 3, 4) == with_number_2_interrupted(0, 1, 2, 3, 4) == []
    assert with_number_2_interrupted(0, 1, 2, 2, 3, 4) == ["duplicated"]
    assert with_number_2_interrupted(0, 1, 4) == ["silently lost"] * 2


def step(number, *kinds):
    key = f"steps/w1/{number}"
    return [
        Event(kind, RECEIVER if kind == "received" else SENDER, number, key, SENDER, number)
        for kind in ("step sent", *kinds)
    ]


def test_each_per_step_key_is_accounted_for_by_itself():
    assert found(FAULT, *step(0, "received", "gradient"), *step(1, "withdrawn"), *step(2, "sender told")) == []
    assert found(FAULT, *step(0), *step(1, "sender told"), Event("killed", RECEIVER, 0.5)) == ["silently lost"]
    assert found(*step(0, "received")) == found(*step(0, "gradient")) == ["silently lost"]
    assert found(*step(0, "withdrawn", "received")) == ["duplicated"]
    assert found(*step(0), Event("killed", SENDER, 5)) == []
    assert found(*step(0), *step(1), Event("killed", SENDER, 5)) == ["silently lost"]


def test_a_shared_job_is_handled_once_or_counted_in_an_error():
    sent = [FAULT, *(Event("job sent", SENDER, number, "jobs", SENDER, number) for number in range(3))]
    handled = [Event("handled", RECEIVER, 5, "jobs", SENDER, number) for number in range(3)]
    error = Event("sender told", SENDER, 6, "jobs", detail="1 message(s) sent on 'jobs' may have died")
    assert found(*sent, *handled) == found(*sent, *handled[1:], error) == []
    assert found(*sent, *handled[1:]) == found(*sent, handled[0], error) == ["silently lost"]
    assert found(*sent, *handled, handled[0]._replace(life="w2.1")) == ["duplicated"]


def test_an_acknowledged_job_is_done_at_least_once_and_twice_only_after_a_fault():
    sent, done = (Event(kind, SENDER, 1, "tasks", SENDER, 0) for kind in ("job sent", "task done"))
    assert found(sent, done) == found(FAULT, sent, done, done) == []
    assert found(FAULT, sent, done._replace(kind="task begun")) == ["silently lost"]
    assert found(sent, done, done) == ["duplicated"]


def test_a_reader_gets_ever_newer_versions_and_the_last():
    def reading(*numbers):
        published = [Event("published", SENDER, number, "w", SENDER, number) for number in range(3)]
        read = [Event("read", RECEIVER, 5 + place, "w", SENDER, number) for place, number in enumerate(numbers)]
        return found(*published, *read, Event("read all", RECEIVER, 20, "w"))

    assert reading(0, 2) == []
    assert reading(2, 2) == ["duplicated"]
    assert reading(2, 1) == ["reordered"]
    assert reading(0, 1) == ["silently lost"]


def call(*kinds, number=0):
    return [
        Event(kind, RECEIVER if "served" in kind else SENDER, 10 * number + place, "calls/w1", SENDER, number)
        for place, kind in enumerate(kinds)
    ]


def test_a_call_runs_once_in_order_and_before_it_returns():
    assert found(*call("served", "result", "served backward", "call gradient")) == []
    assert found(*call("served", "served", "result")) == ["duplicated"]
    assert found(*call("served", "result", "served backward", "served backward")) == ["duplicated"]
    assert found(*call("result")) == found(*call("result", "served")) == ["silently lost"]
    assert found(*call("served", "result", "call gradient")) == ["silently lost"]
    assert found(*call("served", number=1), call("served")[0]._replace(time=20)) == ["reordered"]


def test_the_result_of_another_call_is_flagged():
    ours, other = (messages.make(KEY, SENDER, number, random.Random(0), size=64) for number in (1, 2))
    right, wrong = messages.result_for(ours), messages.result_for(other)
    assert messages.is_result_for(ours, right)
    assert not messages.is_result_for(ours, (right[0] + 1, *right[1:]))
    assert not messages.is_result_for(ours, (right[0], wrong[1], right[2]))
    assert not messages.is_result_for(ours, (*right[:2], wrong[2]))


def test_a_reply_may_time_out_only_in_faults_or_before_its_stream_is_up():
    timeout = call("sender gave up", number=1)
    assert found(*timeout) == found(FAULT, *call("served", "result"), *timeout) == []
    assert found(*call("served", "result"), *timeout) == ["late"]


def test_a_remote_error_needs_a_failed_allocation_at_the_owner():
    error = Event("remote error", SENDER, 10, "calls/w1", detail="failed at 'w1' with MemoryError", seconds=1)
    cause = Event("allocation failed", RECEIVER, 9.5)
    assert found(error, cause) == []
    assert found(error, cause._replace(time=5)) == found(error, cause._replace(life="w2.1")) == ["false alarm"]
    assert found(error._replace(detail="failed at 'w1' with KeyError"), cause) == ["false alarm"]


def test_a_token_may_raise_only_if_its_own_value_was_dropped():
    error = Event("gradient error", SENDER, 10, "gradients/w1", SENDER, 3)
    cause = Event("value dropped", RECEIVER, 9, "gradients/w1", SENDER, 3)
    assert found(error, cause) == []
    assert found(FAULT, error) == found(error, cause._replace(number=2)) == ["false alarm"]


@pytest.mark.parametrize("key", ["gradients/w1", ""], ids=["send", "close"])
def test_a_dropped_token_excuses_one_error(key):
    error = Event("gradient error", SENDER, 10, key, detail="a gradient for 'gradients/w1' is lost")
    cause = Event("token dropped", SENDER, 9, "gradients/w1", SENDER, 3)
    assert found(error, cause) == found(error, cause._replace(kind="maybe sent")) == []
    assert found(FAULT, error) == found(error, error, cause) == ["false alarm"]
    assert found(error, cause._replace(time=11)) == found(error, cause._replace(key="gradients/w2")) == ["false alarm"]


def test_a_late_wait_is_flagged_unless_its_own_process_was_frozen():
    late = Event("overdue", SENDER, 20, KEY, seconds=6)
    assert found(late) == ["late"]
    assert found(late, Event("frozen", RECEIVER, 15), Event("thawed", RECEIVER, 19)) == ["late"]
    assert found(late, Event("frozen", SENDER, 15), Event("thawed", SENDER, 19)) == []


def test_a_lost_peer_before_any_fault_is_flagged():
    assert found(told("receiver", 5), Event("killed", SENDER, 20)) == ["false alarm"]


def test_a_reset_or_a_cut_excuses_no_error_but_a_timeout_in_the_cut():
    cut = Event("mended", RECEIVER, 9, seconds=1)
    assert found(Event("reset", SENDER, 8), cut, told("receiver", 10)) == ["false alarm"]
    timeout = [*call("served", "result"), *call("sender gave up", number=1)]
    assert found(*timeout, cut) == []
    assert found(*timeout, cut._replace(time=5)) == found(*timeout, Event("reset", SENDER, 9)) == ["late"]


def test_growth_is_flagged():
    before = {"w0": Footprint(100, 20)}
    assert not list(leaks(before, {"w0": Footprint(100 + MEMORY_ALLOWANCE, 20)}))
    assert len(list(leaks(before, {"w0": Footprint(101 + MEMORY_ALLOWANCE, 21)}))) == 2


LEAKS = """
import ctypes, mmap, sys
from tensorlink._memory.mapping import MEMORY, Mapping, sealed_memfd
from tests.soak.memory import memory_in_use

def touched(mapping):
    MEMORY[mapping.address : mapping.address + mapping.size] = bytes(mapping.size)
    return mapping

def library():
    with open(ctypes.__file__, "rb") as file:
        return [each for _ in range(400) if (each := mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)).read()]

size, kept = 5 << 20, []
for leak in (
    lambda: [[] for _ in range(size // 64)],
    lambda: bytearray(size),
    lambda: touched(Mapping(size)),
    lambda: touched(Mapping(size, sealed_memfd(size))),
    lambda: [bytes(2000) for _ in range(size // 1000)][::50],  # which leaves the heap full of holes
    library,
):
    before = memory_in_use()
    kept.append(leak())
    print(memory_in_use() - before)
"""


@pytest.mark.slow
def test_every_kind_of_leak_is_measured_and_neither_free_heap_nor_a_files_pages():
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | ENVIRONMENT}
    growths = map(int, subprocess.check_output([sys.executable, "-c", LEAKS], **options).split())
    assert [growth > MEMORY_ALLOWANCE for growth in growths] == [True] * 4 + [False] * 2


def test_a_line_cut_short_by_a_kill_is_skipped(tmp_path):
    (tmp_path / "w0.1.jsonl").write_text('["sent", "w0.1", 1.0]\n["sent", "w0')
    assert read_journals(tmp_path) == [Event("sent", "w0.1", 1.0)]
