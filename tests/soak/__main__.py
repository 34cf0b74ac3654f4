"""`python -m tests.soak`: a phase without faults, one with resets and cuts, one with all faults, and a verdict."""

import argparse
import collections
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import __doc__ as description
from .checker import KINDS, History, Violation, leaks
from .cluster import FAULTS, HARMLESS_FAULTS, Cluster, Stalled
from .journal import read_journals
from .plan import RALLIES, TIMEOUT, WORKERS

_FAULTS_BETWEEN_RECOVERIES = len(FAULTS)
_VIOLATIONS_SHOWN = 20


def count(text):
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="fixes the faults and the messages, but not their timing")
    parser.add_argument("--faults", type=count, default=280, help="the least number of faults")
    parser.add_argument(
        "--harmless-faults", type=count, default=60, help="the least number of cuts and spells of resets"
    )
    parser.add_argument("--messages", type=count, default=100_000, help="the least number to deliver among the faults")
    parser.add_argument("--calm-messages", type=count, default=50_000, help="the number to watch for leaks; 0 skips")
    parser.add_argument("--time-limit", type=count, default=1200, help="the seconds after which the run fails")
    return parser.parse_args()


def run_calm(cluster, messages):
    cluster.deliver(messages)  # makes the links, and fills the caches
    cluster.fill_layout_tables()
    before, start = cluster.footprints(), cluster.delivered
    cluster.deliver(messages)
    after = cluster.footprints()
    memory = max(after[name].memory - before[name].memory for name in after) / (1 << 20)
    descriptors = max(after[name].descriptors - before[name].descriptors for name in after)
    print(
        f"without faults: {cluster.delivered - start:,} messages; "
        f"no process grew by more than {memory:.2f} MiB or {descriptors} descriptors"
    )
    return leaks(before, after)


def run_harmless(cluster, faults):
    start = cluster.delivered
    for _ in range(0, faults, len(HARMLESS_FAULTS)):
        cluster.disturb()
    print(f"with resets and cuts alone: {cluster.delivered - start:,} messages, {listed(cluster.faults)}")
    cluster.faults.clear()


def run_faults(cluster, faults, messages):
    cluster.lose_patience()
    start = cluster.delivered
    while cluster.faults.total() < faults or cluster.delivered - start < messages:
        for _ in range(min(faults, _FAULTS_BETWEEN_RECOVERIES)):
            cluster.disrupt()
        cluster.recover()  # else the next kill would hide a stream that is stuck
        print(f"  {cluster.faults.total()} faults, {cluster.delivered - start:,} messages", file=sys.stderr)
    print(f"with faults: {cluster.delivered - start:,} messages, {cluster.faults.total()} faults")
    print(f"faults: {listed(cluster.faults)}")


def summarize(history, violations):
    errors = history.of("sender told", "receiver told", "close told")
    print(f"transports: {', '.join(sorted({event.detail for event in history.of('transport')}))}")
    print(f"checked: {len(history.of('received')):,} values, {len(history.of('gradient')):,} gradients")
    print(f"remote calls: {len(history.of('result')):,} results, {len(history.of('call gradient')):,} backward passes")
    print(f"read without the lock: {', '.join(describe_rallies(history))}")
    print(f"one to many: {len(history.of('handled')):,} shared jobs, {len(history.of('read')):,} published values")
    begun = history.of("task begun")
    again = len(begun) - len({(event.sender, event.number) for event in begun})
    print(f"acknowledged: {len(history.of('task done')):,} jobs, with {again:,} begun again")
    print(f"network: {len(history.of('reset')):,} resets, {len(history.of('mended'))} cuts")
    print(f"lost in faults: {len(history.lost()):,} messages, with {len(errors):,} PeerLost errors")
    interrupted, failed = history.of("sender interrupted", "receiver interrupted"), history.of("allocation failed")
    print(f"cut short: {len(interrupted):,} calls, by a signal or by one of {len(failed):,} failed allocations")
    dropped, raised = history.of("token dropped", "value dropped"), history.of("gradient error")
    print(f"dropped in faults: {len(dropped):,} tokens and values, with {len(raised):,} GradientErrors")
    print(f"per-step keys: {len(history.of('step sent')):,}, with {len(history.of('withdrawn')):,} taken back")
    print(f"latest end of a wait: {history.worst_overrun(TIMEOUT):.2f} s after its limit of {TIMEOUT:g} s")
    counts = collections.Counter(violation.kind for violation in violations)
    print(f"violations: {', '.join(f'{counts[kind]} {kind}' for kind in KINDS)}")
    for kind, detail in violations[:_VIOLATIONS_SHOWN]:
        print(f"  {kind}: {detail}")


def describe_rallies(history):
    """For each kind of rally, how many of the frames that reached its programs were read without the lock."""
    reads = history.of("read without the lock")
    frames = history.of("received", "gradient", "served", "result", "served backward", "call gradient")
    for kind in "values", "gradients", "calls":
        keys = {stream.key for stream in RALLIES if stream.kind == kind}
        unlocked = sum(event.number for event in reads if event.key in keys)
        yield f"{unlocked:,} of {sum(event.key in keys for event in frames):,} frames in rallies of {kind}"


def listed(counts):
    return ", ".join(f"{number} {name}" for name, number in sorted(counts.items()))


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no frozen process is left behind
    sys.stdout.reconfigure(line_buffering=True)
    folder, began, violations = Path(tempfile.mkdtemp(prefix="tensorlink-soak-")), time.monotonic(), []
    print(f"seed {arguments.seed}: {WORKERS} workers and a server on loopback")
    with Cluster(folder, arguments.seed, arguments.time_limit) as cluster:
        try:
            cluster.start(fill_tables=arguments.calm_messages > 0)
            if arguments.calm_messages:
                violations += run_calm(cluster, arguments.calm_messages)
            if arguments.harmless_faults:
                run_harmless(cluster, arguments.harmless_faults)
            run_faults(cluster, arguments.faults, arguments.messages)
            cluster.finish()
        except Stalled as error:
            violations.append(Violation("stalled", str(error)))
    history = History(cluster.events + read_journals(folder))
    violations += history.violations(TIMEOUT)
    summarize(history, violations)
    if violations:
        (folder / "faults.log").write_text("".join(f"{e.time} {e.life} {e.kind}\n" for e in cluster.events))
        print(f"FAILED after {time.monotonic() - began:.0f} s; the journals and logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    print(f"passed in {time.monotonic() - began:.0f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
