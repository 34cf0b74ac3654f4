"""A client ends while other calls are under way."""

import pytest

import tensorlink as tl
from tensorlink._runtime.waits import Waits

from ..support.helpers import in_background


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
