"""Splits every family in transformers' auto classes at a tiny size, and compares it with the unsplit model."""

import argparse
import collections
import fnmatch
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import transformers

from tensorlink import LinkTimeout
from tensorlink.pipeline import SplitError

from .checks import CHECKS, NotApplicable
from .families import all_families, build

BUILD = "build"
_FAULTS = ("wrong", "error", "hang", "crash")
_SECONDS = 600  # for one family
_TARGET = 0.98


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns for the classes, such as 'Llama*'")
    parser.add_argument("--checks", nargs="*", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--results", type=Path, default=Path("build/sweep.json"), help="where they are kept")
    parser.add_argument("--failed", action="store_true", help="keep the results that were right, and run the others")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args()
    kinds = {key: kind for key, kind in all_families().items() if any(fnmatch.fnmatch(key, n) for n in options.names)}
    if not kinds:
        parser.error("no family has such a name")
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    tasks = {}
    for name in kinds:
        known = results.get(name, {}) if options.failed else {}
        checks = [each for each in options.checks if known.get(each, [None])[0] not in ("right", "n/a")]
        if checks or known.get(BUILD, [None])[0] != "right":
            tasks[name] = checks
    # What has never run comes first, so that a sweep that was interrupted goes on.
    tasks = dict(sorted(tasks.items(), key=lambda task: task[0] in results))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for name, outcomes in _in_children(tasks, options.jobs):
        results[name] = results.get(name, {}) | outcomes if outcomes[BUILD][0] == "right" else outcomes
        options.results.write_text(json.dumps(results, indent=1))
        for check, (outcome, summary, details) in outcomes.items():
            if outcome != "right" and (outcome != "n/a" or check == BUILD or options.verbose):
                print(f"{name}, {check}: {outcome}: {details if options.verbose else summary}", flush=True)
    return _report({name: results[name] for name in kinds}, kinds, options.checks)


def _in_children(tasks, jobs):
    """Each family in a fork of its own, which has the imports already, and whose crash costs only that family."""
    logging.disable()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    _import_all()
    context, waiting, running = multiprocessing.get_context("fork"), list(tasks)[::-1], {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            name, folder = waiting.pop(), tempfile.TemporaryDirectory()
            child = context.Process(target=_check, args=(name, tasks[name], folder.name, writer))
            child.start()
            writer.close()
            running[reader] = name, child, folder, time.monotonic() + _SECONDS, {}
        ready = multiprocessing.connection.wait(running, timeout=1)
        for reader, (name, child, folder, deadline, outcomes) in list(running.items()):
            try:
                if reader in ready:
                    outcomes.update(reader.recv())
                if time.monotonic() < deadline:
                    continue
                fault = "hang"
            except EOFError:
                fault = "crash"
            child.kill()
            child.join()
            folder.cleanup()
            del running[reader]
            if outcomes.setdefault(BUILD, ["n/a", fault, fault])[0] == "right":
                outcomes = {each: [fault, "", ""] for each in tasks[name]} | outcomes
            yield name, outcomes


def _import_all():
    """What every child would otherwise import, or the collector touch and so copy."""
    import torch._dynamo  # noqa: F401

    with tempfile.TemporaryDirectory() as folder:
        build("LlamaForCausalLM", folder)
    gc.freeze()


def _check(name, checks, folder, writer):
    try:
        family = build(name, folder)
    except Exception as error:
        return writer.send({BUILD: _outcome("n/a", error)})
    writer.send({BUILD: ["right", ", ".join(family.batches[0]), ""]})
    for check in checks:
        try:
            CHECKS[check](family)
            writer.send({check: ["right", "", ""]})
        except Exception as error:
            kinds = {NotApplicable: "n/a", SplitError: "refused", AssertionError: "wrong"}
            kinds |= {TimeoutError: "hang", LinkTimeout: "hang"}
            writer.send({check: _outcome(kinds.get(type(error), "error"), error)})


def _outcome(kind, error):
    summary = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return [kind, summary, "".join(traceback.format_exception(error))]


def _report(results, kinds, checks):
    built = collections.Counter(kinds[name] for name, each in results.items() if each[BUILD][0] == "right")
    print(
        f"\ntransformers {transformers.__version__}: {built.total()} of {len(results)} families run unsplit when tiny"
    )
    print(", ".join(f"{count} {kind}" for kind, count in built.items()))
    has_failed = False
    for check in checks:
        counts = collections.Counter(each[check][0] for each in results.values() if check in each)
        del counts["n/a"]
        print(f"{check:>16}: {counts.total()} compared, {', '.join(f'{n} {what}' for what, n in counts.most_common())}")
        has_failed |= any(counts[each] for each in _FAULTS) or counts["right"] < _TARGET * counts.total()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
