"""When a permit holds, and that one which does not hold changes nothing."""

import gc
import sys

import pytest

from .parts import LAYOUT, End, address_of, capacity, packet, read_all


def take_the_lock(end):
    assert end.gate.acquire()


def take_and_release_the_lock(end):
    assert end.gate.acquire()
    end.gate.release()


def issue_under_the_lock(end):
    assert end.gate.acquire()
    end.permit = end.issue()


ENDINGS = {
    "locked": take_the_lock,
    "was locked": take_and_release_the_lock,
    "issued under the lock": issue_under_the_lock,
    "urgent task": lambda end: end.urgent.append(print),
    "full journal": lambda end: end.journal.extend([None] * 1024),
    "full receipts": lambda end: end.receipts.extend(range(256)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_permit_that_has_ended_moves_nothing(rings, ending):
    end = End(rings.second)
    rings.first.write(packet(b"data"))
    assert end.permit.holds
    ENDINGS[ending](end)
    before = bytes(rings.memory), end.journal.copy(), end.receipts.copy()
    assert not end.permit.holds
    assert end.send(b"data") is False
    assert end.take(4) == (False, bytes(4))
    assert (rings.memory, end.journal, end.receipts) == before


def test_a_failed_attempt_on_the_lock_ends_no_permit(rings):
    end = End(rings.first)
    with pytest.raises(RuntimeError):
        end.gate.release()
    with pytest.raises(ValueError):
        end.gate.acquire(False, 1)
    assert end.permit.holds


def test_sends_stop_once_the_credit_is_exceeded_under_all_permits_together(rings):
    end = End(rings.first, credit=20)
    for _ in range(3):
        assert end.send(b"data", cost=10)
        end.permit = end.issue()
    assert end.send(b"data", cost=10) is False
    take_and_release_the_lock(end)
    end.permit = end.issue()
    assert end.send(b"data", cost=10)


@pytest.mark.parametrize("spare", [0, 10, -1])
def test_a_send_without_room_keeps_its_receipts(rings, spare):
    end = End(rings.first)
    end.receipts.append(7)
    assert end.send(bytes(capacity() - spare)) is False
    assert (end.receipts, end.journal, rings.second.has_data()) == ([7], [], False)


@pytest.mark.parametrize("receipt", [-1, 1 << 64, "7"])
def test_a_receipt_that_c_cannot_write_is_left_to_python(rings, receipt):
    end = End(rings.first)
    end.receipts.append(receipt)
    assert end.send(b"data") is False
    assert (end.receipts, end.journal, rings.second.has_data()) == ([receipt], [], False)


def test_a_take_that_cannot_hand_over_its_proof_is_undone(rings):
    end, target = End(rings.second), bytearray(4)
    rings.first.write(packet(b"data"))
    with pytest.raises((SystemError, TypeError)):
        end.permit.take(LAYOUT, address_of(target), 4, 0.0, (), None)
    assert (end.journal, end.receipts, target) == ([], [], bytes(4))
    assert end.take(4) == (True, b"data")


INTRUSIONS = {
    "locks": take_and_release_the_lock,
    "reads": lambda end: read_all(end.ring),
    "closes": lambda end: end.ring.close(),
}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the collector runs only between bytecodes")
@pytest.mark.parametrize("intrusion", INTRUSIONS)
def test_a_take_notices_what_the_garbage_collector_has_done_inside_it(rings, intrusion):
    end, target, is_armed = End(rings.second), bytearray(4), False
    take, address, thresholds = end.permit.take, address_of(target), gc.get_threshold()
    rings.first.write(packet(b"data", receipts=range(100)))  # their tuple is too long for any free list

    def intrude(phase, _):
        if is_armed and phase == "start":
            INTRUSIONS[intrusion](end)

    gc.callbacks.append(intrude)
    gc.set_threshold(1)
    try:
        gc.collect(0)
        counted = set()  # so that the next object starts a collection
        is_armed = True
        outcome = take(LAYOUT, address, 4, 0.0, end.taken, counted)
        is_armed = False
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(intrude)
    assert (outcome, target, end.journal, end.receipts, end.taken) == (False, bytes(4), [], [], [])
