"""A client or a wait ends while other calls are under way."""

import sys
import threading

import pytest

import tensorlink as tl
from tensorlink._core.operation import Blocked
from tensorlink._runtime.waits import Waits

from ..support.helpers import eventually, in_background
from ..support.insides import locked


def test_done_does_not_raise_the_abort_that_it_reads(pair):
    a, b = pair
    handle = b.irecv("k")
    in_background(a.abort, "enough")
    while not handle.done():
        pass
    with pytest.raises(tl.Aborted):
        handle.wait()


def test_close_accounts_for_a_send_that_slips_in_as_it_wakes(pair, monkeypatch):
    a, b = pair
    a.send("k", 0)  # unmatched, so that close has to wait
    due = ["late"]

    def wake_late(*arguments):
        if due:
            a._member.unlocked(in_background(b.recv, "k").result)
        Waits.wait(a._member._waits, *arguments)
        if due:
            a._member.unlocked(in_background(a.send, due.pop(), 2).result)

    monkeypatch.setattr(a._member, "wait", wake_late)
    with pytest.raises(tl.LinkTimeout, match="could not deliver the messages on 'late'"):
        a.close(timeout=0.5)


def test_a_long_wait_may_end_at_any_point_of_a_report(join):
    """A task ends its wait without the lock, so it can do so between any two bytecodes of another thread."""
    member = join()._member
    waits = [member.shown(Blocked("recv", "k")) for _ in range(100)]
    for wait in waits:
        wait.__enter__()

    def end_one(frame, event, argument):
        if frame.f_code is not Waits.report.__code__:
            return None
        frame.f_trace_opcodes = True
        if waits:
            waits.pop().__exit__(None, None, None)
        return end_one

    def report():
        previous = sys.gettrace()
        sys.settrace(end_one)
        try:
            member._waits.report()
        finally:
            sys.settrace(previous)

    member.call(report)
    assert len(member._waits._long) == len(waits) < 100


def test_a_thread_that_waits_for_the_lock_sleeps_until_it_has_it(join, monkeypatch):
    client, tries = join(), []
    loop = client._member._loop
    acquire = loop._acquire

    def counted(*arguments, **options):
        if threading.current_thread() not in (threading.main_thread(), loop._thread):
            tries.append(arguments)
        return acquire(*arguments, **options)

    monkeypatch.setattr(loop, "_acquire", counted)
    with locked(client):
        calling = in_background(client._member.call, int)
        eventually(lambda: len(tries) > 1)
        with pytest.raises(TimeoutError):
            calling.result(0.05)
    calling.result()
    assert tries == [(False,), ()]
