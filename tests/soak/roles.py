"""What a worker's threads do: each is one end of a stream."""

import collections
import contextlib
import functools
import itertools
import random
import time

import torch

import tensorlink as tl
from tensorlink._channel.twin import TABLE_SIZE

from . import messages
from .plan import JOBS, POLL, STREAMS, TASKS, TIMEOUT, VERSIONS, Order, soloist, time_to_solo

_MEAN_PAUSE = 0.15
_LONGEST_BURST = 12
_USUAL, _USUAL_IN_A_RALLY = 0.5, 0.95  # the shares of messages whose layouts recur
_RESULTS_DROPPED = 0.1
_MESSAGES_HELD = 8
_VERSION_BYTES = 1100 << 10  # three chunks


def jobs_of(worker):
    """Each is a function and its arguments."""
    sending = {"values": _send_values, "gradients": _send_for_gradients, "steps": _send_steps}
    sending |= {"calls": _make_calls, "jobs": _send_jobs, "tasks": _send_jobs, "weights": _publish}
    receiving = {"values": _receive, "gradients": _receive, "steps": _receive_steps, "calls": _serve}
    jobs = [(sending[stream.kind], worker, stream) for stream in STREAMS if stream.sender == worker.slot]
    incoming = {stream.key: stream for stream in STREAMS if stream.receiver == worker.slot}
    jobs += [(receiving[stream.kind], worker, stream) for stream in incoming.values()]
    jobs += [(_read, worker, stream) for stream in VERSIONS if stream.sender != worker.slot]
    jobs += [] if worker.slot == TASKS.sender else [(_do_tasks, worker)]
    return jobs + ([] if worker.slot in JOBS else [(_do_jobs, worker)])


def _turns(worker, stream, before_rest=lambda rng: None):
    """Yields a random generator whenever the stream should send: in bursts and solos, unless told to pause."""
    rng = random.Random(f"{worker.seed} {worker.life} {stream}")
    index = STREAMS.index(stream)
    while worker.order < Order.LEAVE:
        order = worker.order
        if order == Order.REST and not worker.board.resting[index]:
            before_rest(rng)
        worker.board.resting[index] = resting = order in (Order.PAUSE, Order.REST)
        for _ in range(0 if resting else rng.randint(1, _LONGEST_BURST)):
            if worker.order == Order.RUN and soloist() is None:
                yield rng
        while not resting and worker.order == Order.RUN and soloist() == stream:
            yield rng
        time.sleep(min(rng.expovariate(1 / _MEAN_PAUSE), 3 * _MEAN_PAUSE, time_to_solo(stream)))


def _message(worker, stream, key, number, rng):
    """A link keeps its latest layouts. Where leaks are watched for, new ones fill that table from the start.

    Jobs are spread over so many links that they would still be filling theirs at the end, so they then bring none.
    """
    usual = _USUAL_IN_A_RALLY if stream.is_rally else _USUAL
    if worker.fills_tables and stream.receiver is None:
        usual = 1
    elif worker.fills_tables and number < TABLE_SIZE:
        usual = 0
    trainable = stream.kind in ("gradients", "steps", "calls")
    return messages.make(key, worker.life, number, rng, trainable, usual=usual)


def _sends(worker, stream, event="sent"):
    """Yields each message that was sent, with its token. A failed send must have no effect, so it is repeated."""
    number = 0
    for rng in _turns(worker, stream):
        message, token = _message(worker, stream, stream.key, number, rng), None
        with worker.call("sender", stream.key) as outcome:
            token = worker.client_for(stream).send(stream.key, message, timeout=TIMEOUT)
        if outcome.failure == "interrupted":
            worker.note("maybe sent", stream.key, message)
            number += 1
        elif token is not None:
            worker.journal.write(event, stream.key, sender=worker.life, number=number)
            number += 1
            yield message, token


def _send_values(worker, stream):
    for message, _ in _sends(worker, stream):
        message["data"].zero_()  # the send has captured it


def _send_jobs(worker, stream):
    for _ in _sends(worker, stream, event="job sent"):
        time.sleep(POLL)


def _do_jobs(worker):
    for job in _arrivals(worker, "jobs", functools.partial(worker.client.recv, shared=True)):
        worker.note("handled" if messages.is_intact("jobs", job) else "corrupt", "jobs", job)
        worker.board.delivered[STREAMS.index(JOBS[int(job["sender"][1])])] += 1
        del job


def _do_tasks(worker):
    """Each takes a while, so that a kill often finds one in hand."""
    for task in _arrivals(worker, TASKS.key, functools.partial(worker.client.recv, shared=True, ack=True)):
        worker.note("task begun" if messages.is_intact(TASKS.key, task) else "corrupt", TASKS.key, task)
        task["data"].zero_()  # the next worker must not see this
        time.sleep(4 * POLL)
        worker.note("task done", TASKS.key, task)
        worker.board.delivered[STREAMS.index(TASKS)] += 1
        del task
        with worker.call("receiver", TASKS.key):  # if it is interrupted, the next one covers this task
            worker.client.ack(TASKS.key)


def _publish(worker, stream):
    """The last version before a rest is tiny.

    Readers keep a newest version to pass it on, in the pool of whoever came before them in its chain. So with a
    large one, a process's footprint would depend on the order of the last chain.
    """
    numbers = itertools.count()

    def publish(rng, size=8):
        version = messages.make(stream.key, worker.life, next(numbers), rng, size=size)
        with worker.call("publisher", stream.key):
            worker.client.publish(stream.key, version)
            worker.note("published", stream.key, version)

    for rng in _turns(worker, stream, before_rest=publish):
        publish(rng, _VERSION_BYTES)
        time.sleep(_MEAN_PAUSE)


def _read(worker, stream):
    for version in _arrivals(worker, stream.key, worker.client.latest):
        worker.note("read" if messages.is_intact(stream.key, version) else "corrupt", stream.key, version)
        worker.board.delivered[STREAMS.index(stream)] += 1
        version["data"].zero_()  # it is this reader's own
        del version
    if worker.order == Order.FINISH:
        worker.journal.write("read all", stream.key)


def _arrivals(worker, key, receive):
    """Yields what comes, until it is time to leave, or to finish and nothing more comes."""
    while worker.order != Order.LEAVE:
        arrived, finishing = [], worker.order == Order.FINISH
        with worker.call("receiver", key) as outcome:
            arrived.append(receive(key, timeout=TIMEOUT / 4))
        if arrived:
            yield arrived.pop()
        elif finishing and outcome.failure != "interrupted":
            return


def _send_for_gradients(worker, stream):
    for message, token in _sends(worker, stream):
        with worker.call("sender", stream.key, message) as outcome:
            token.backward()
            _check_gradient(worker, "gradient", stream, message, messages.gradient_for(message))
        if outcome.failure in ("told", "gave up", "interrupted"):
            worker.note("token dropped", stream.key, message)
        del token


def _check_gradient(worker, kind, stream, message, expected):
    # Taken away, or it would keep its pool from emptying during a pause.
    gradient, message["weights"].grad = message["weights"].grad, None
    worker.note(kind if gradient is not None and torch.equal(gradient, expected) else "corrupt", stream.key, message)
    worker.board.delivered[STREAMS.index(stream)] += 1


def _make_calls(worker, stream):
    remote = tl.RemoteModule(stream.key, worker.client_for(stream), timeout=TIMEOUT)
    for number, rng in enumerate(_turns(worker, stream)):
        message, result = _message(worker, stream, stream.key, number, rng), None
        is_dropped = rng.random() < _RESULTS_DROPPED  # so the owner must be told to free its graph
        with worker.call("sender", stream.key, message):
            result = remote(message)
            worker.note("result" if messages.is_result_for(message, result) else "corrupt", stream.key, message)
        if result is not None and not is_dropped:
            with worker.call("sender", stream.key, message):
                result[1].backward(messages.gradient_for(message))
                _check_gradient(worker, "call gradient", stream, message, messages.gradient_through_call(message))
        del result


def _serve(worker, stream):
    def check(message, gradient):
        is_right = messages.is_intact(stream.key, message) and torch.equal(gradient, messages.gradient_for(message))
        worker.note("served backward" if is_right else "corrupt", stream.key, message)

    def target(message):
        worker.note("served" if messages.is_intact(stream.key, message) else "corrupt", stream.key, message)
        result = messages.result_for(message)
        result[1].register_hook(functools.partial(check, message))
        return result

    while worker.order < Order.LEAVE:
        time.sleep(POLL)
        # The server may be away, or may not know yet that our predecessor died.
        with (
            contextlib.suppress(tl.KeyConflict, tl.LinkTimeout),
            tl.serve(stream.key, worker.client_for(stream), target) as service,
        ):
            while worker.order < Order.LEAVE:
                with contextlib.suppress(tl.LinkTimeout):
                    service.wait(TIMEOUT / 4)
                    raise AssertionError(f"{service} by itself")


def _send_steps(worker, stream):
    """Every message has a key of its own, so each needs the server, and each could leak."""
    steps, slot = worker.board.steps, stream.receiver
    steps[slot] += 1  # a predecessor may have used its key
    for rng in _turns(worker, stream):
        key = f"{stream.key}/{steps[slot]}"
        if _run_step(worker, key, _message(worker, stream, key, steps[slot], rng)):
            worker.board.delivered[STREAMS.index(stream)] += 1
        steps[slot] += 1


def _run_step(worker, key, message):
    """Send it, and see it through to its gradient, an error, or its return. True for the gradient."""
    with worker.call("sender", key) as outcome:
        handle = worker.client.isend(key, message, grad="manual")
    if outcome.failure:
        return False
    worker.note("step sent", key, message)
    while outcome.failure not in ("told", "gradient error") and worker.order != Order.LEAVE:
        with worker.call("sender", key, message) as outcome:
            gradient = worker.client.recv(f"{key}:grad", timeout=TIMEOUT)["weights"]
            worker.note(
                "gradient" if torch.equal(gradient, messages.gradient_for(message)) else "corrupt", key, message
            )
            return True
        if outcome.failure != "interrupted" and handle.cancel():
            worker.note("withdrawn", key, message)
            break
    return False


def _receive_steps(worker, stream):
    step = 0
    while worker.order < Order.LEAVE:
        step = max(step, worker.board.steps[worker.slot])  # its sender has finished with the earlier ones
        key, message = f"{stream.key}/{step}", None
        with worker.call("receiver", key):
            message = worker.client.recv(key, timeout=TIMEOUT / 4)
        if message is not None:
            _accept(worker, key, message)
            _answer(worker, key, message)
            step += 1


def _receive(worker, stream):
    key, client = stream.key, worker.client_for(stream)
    streams = {f"w{each.sender}": each for each in STREAMS if each.key == key}
    held = collections.deque()  # checked again later, in case their memory is reused under them
    while worker.order != Order.LEAVE:
        message, finishing = None, worker.order == Order.FINISH
        with worker.call("receiver", key) as outcome:
            message = client.recv(key, timeout=TIMEOUT / 4)
        if outcome.failure == "interrupted":
            continue
        if message is not None:
            _accept(worker, key, message)
            held.append(message)
            if stream.kind == "gradients":
                _answer(worker, key, message)
            else:
                worker.board.delivered[STREAMS.index(streams[message["sender"].split(".")[0]])] += 1
        elif finishing:
            return
        while len(held) > (0 if message is None else _MESSAGES_HELD):
            if not messages.is_intact(key, old := held.popleft()):
                worker.note("corrupt", key, old)
            del old


def _answer(worker, key, message):
    with worker.call("receiver", key) as outcome:
        message["weights"].backward(messages.gradient_for(message))
    if outcome.failure == "interrupted":
        worker.note("value dropped", key, message)
        message["weights"] = message["weights"].detach()


def _accept(worker, key, message):
    worker.note("received" if messages.is_intact(key, message) else "corrupt", key, message)
