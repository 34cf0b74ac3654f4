"""Runs functions as the members of a group."""

import contextlib
import multiprocessing
import multiprocessing.connection
import pickle
import queue
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from .. import Aborted, GroupClient, GroupServer, PeerLost

PeerFunction = Callable[[GroupClient], Any]

_ROOT_CAUSE_SECONDS = 1.0
_CULPRIT_SECONDS = 5.0  # a peer that is known to have failed may still be closing its client
_WIND_DOWN_SECONDS = 2.0
_DIAGNOSIS_SECONDS = 10.0  # for a stuck wait to end in a LinkTimeout, which says why, within the time limit


@dataclass
class _Report:
    index: int
    result: Any = None
    error: BaseException | None = None


_NextReport = Callable[[float], _Report | None]


class _PeerTraceback(Exception):
    """Carries the traceback of a failure in another process."""


def run_peers(
    *peers: PeerFunction,
    processes: bool = False,
    time_limit: float = 120.0,
    start_method: str = "spawn",
    **options: Any,
) -> list[Any]:
    """Call each function with a client of its own, on a server of their own, and return their results.

    The first real failure is raised at once, with its traceback, and the other peers are stopped.

    Args:
        peers: functions that take a `GroupClient`. The clients are named `peer0`, `peer1` and so on.
        processes: run each in a process instead of a thread. Functions and results must then be picklable.
        time_limit: seconds for the whole run, after which `TimeoutError` names the peers still running.
        start_method: how `multiprocessing` starts the processes.
        options: keywords for every `GroupClient`, such as `transport`. `timeout` defaults to under `time_limit`.
    """
    for peer in peers:
        if not callable(peer):
            raise TypeError(f"run_peers() takes functions, not a {type(peer).__name__}; unpack a list with *")
    if fixed := {"address", "name"}.intersection(options):
        raise TypeError(f"run_peers() chooses each client's {fixed.pop()} itself")
    if not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}")
    with GroupServer(secret=options.get("secret")) as server:
        timeout = max(time_limit - _DIAGNOSIS_SECONDS, time_limit / 2)
        options = {"timeout": timeout, **options, "address": server.address}
        running = _in_processes(peers, options, start_method) if processes else _on_threads(peers, options)
        with running as next_report:
            return _collect(next_report, len(peers), time_limit)


def _collect(next_report: _NextReport, count: int, time_limit: float) -> list[Any]:
    results: list[Any] = [None] * count
    running = [f"peer{index}" for index in range(count)]
    consequences: list[BaseException] = []
    deadline = end = monotonic() + time_limit
    while running and (remaining := deadline - monotonic()) > 0:
        report = next_report(min(remaining, 1.0))
        if report is None:
            continue
        results[report.index] = report.result
        running.remove(f"peer{report.index}")
        if report.error is not None:
            report.error.add_note(f"raised in peer{report.index}")
            if not isinstance(report.error, PeerLost | Aborted):
                raise report.error
            consequences.append(report.error)  # its cause is probably about to be reported
            culprits = {each.peer for each in consequences if isinstance(each, PeerLost)}.intersection(running)
            deadline = min(end, monotonic() + (_CULPRIT_SECONDS if culprits else _ROOT_CAUSE_SECONDS))
    if consequences:
        raise consequences[0]
    if running:
        raise TimeoutError(f"{', '.join(running)} had not finished after {time_limit:g} s")
    return results


def _run(
    index: int,
    peer: PeerFunction,
    options: dict[str, Any],
    report: Callable[[_Report], None],
    on_join: Callable[[GroupClient], None] = lambda client: None,
) -> None:
    try:
        with GroupClient(name=f"peer{index}", **options) as client:
            on_join(client)
            result = peer(client)
        report(_Report(index, result))
    except BaseException as error:
        report(_Report(index, error=error))


@contextlib.contextmanager
def _on_threads(peers: Sequence[PeerFunction], options: dict[str, Any]) -> Iterator[_NextReport]:
    reports: queue.SimpleQueue[_Report] = queue.SimpleQueue()
    clients: list[GroupClient] = []
    stopping = threading.Event()

    def stop(client: GroupClient) -> None:
        client.abort("run_peers is stopping, after a failure or at its time limit")

    def on_join(client: GroupClient) -> None:
        clients.append(client)
        if stopping.is_set():
            stop(client)

    def next_report(timeout: float) -> _Report | None:
        with contextlib.suppress(queue.Empty):
            return reports.get(timeout=timeout)
        return None

    threads = [
        threading.Thread(
            target=_run, args=(index, peer, options, reports.put, on_join), name=f"peer{index}", daemon=True
        )
        for index, peer in enumerate(peers)
    ]
    try:
        for thread in threads:
            thread.start()
        yield next_report
    finally:
        stopping.set()
        for client in list(clients):
            stop(client)
        # A thread cannot be killed, so one that is busy outside tensorlink is left to end by itself.
        deadline = monotonic() + _WIND_DOWN_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(deadline - monotonic(), 0))


@contextlib.contextmanager
def _in_processes(peers: Sequence[PeerFunction], options: dict[str, Any], start_method: str) -> Iterator[_NextReport]:
    context: Any = multiprocessing.get_context(start_method)
    started: list[Any] = []
    unheard: dict[Any, int] = {}

    def next_report(timeout: float) -> _Report | None:
        ready: list[Any] = multiprocessing.connection.wait(unheard, timeout)
        if not ready:
            return None
        with ready[0] as pipe:
            index = unheard.pop(pipe)
            return _read_report(index, pipe, started[index])

    try:
        for index, peer in enumerate(peers):
            reading, writing = context.Pipe(duplex=False)
            unheard[reading] = index
            process = context.Process(target=_process_main, args=(index, peer, options, writing))
            with writing:
                try:
                    process.start()
                except (pickle.PicklingError, AttributeError) as error:
                    raise TypeError(
                        f"peer{index} cannot be sent to a process ({error}); use a function from the top level of "
                        "a module, with functools.partial for its arguments"
                    ) from None
            started.append(process)
        yield next_report
    finally:
        for index, process in enumerate(started):
            process.join(0 if index in unheard.values() else _WIND_DOWN_SECONDS)
            process.kill()
            process.join()
            process.close()
        for pipe in unheard:  # only now, or a peer that was about to report would print a broken pipe's traceback
            pipe.close()


def _process_main(index: int, peer: PeerFunction, options: dict[str, Any], pipe: Any) -> None:
    def report(report: _Report) -> None:
        # Plain pickle copies tensors. Multiprocessing's own would share them with a process that is ending.
        if report.error is None:
            pipe.send_bytes(pickle.dumps((report.result, None, None)))
            return
        error, text = report.error, "".join(traceback.format_exception(report.error))
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(f"{type(error).__name__}: {error}")
        pipe.send_bytes(pickle.dumps((None, error, text)))

    _run(index, peer, options, report)


def _read_report(index: int, pipe: Any, process: Any) -> _Report:
    try:
        result, error, text = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        process.join(_WIND_DOWN_SECONDS)
        return _Report(index, error=RuntimeError(f"peer{index} ended with exit code {process.exitcode} and no result"))
    if error is not None:
        error.__cause__ = _PeerTraceback(f"in peer{index}:\n\n{text}")
    return _Report(index, result, error)
