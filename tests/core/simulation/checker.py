"""The promises, checked from what the programs saw and nothing else."""

from collections import defaultdict
from dataclasses import dataclass, field


class Violation(AssertionError):
    pass


def require(condition, rule, detail):
    if not condition:
        raise Violation(f"{rule}: {detail}")


ACKNOWLEDGED, MIXED = "pool/acked", "pool/mixed"  # whose workers always, and sometimes, take jobs with `ack=True`


def is_shared(key):
    return key.startswith("pool/") and not key.endswith(":grad")


@dataclass(eq=False)
class Letter:
    """The content of one message, and what has become of it."""

    sender: str
    key: str
    number: int  # among its sender's on its key
    accepted: bool = False  # the send has succeeded
    excused: bool = False  # an error has named it, or its sender has been killed
    arrived: bool = False
    link: object = None  # the end that it left by
    receiver: str | None = None
    gradients: set = field(default_factory=set)  # as its receivers answered
    answers: int = 0
    is_spoilt: bool = False  # its worker was killed, and had not answered it
    may_come_again: bool = False  # its last worker took it with `ack=True`
    results: list = field(default_factory=list)  # for each ack, the letter that was sent before it, or None
    hand_outs: int = 0
    has_failed: bool = False  # its send has, or it was taken back

    def __repr__(self):
        return f"<{self.sender} to {self.key!r} no. {self.number}>"


class Checker:
    def __init__(self):
        self.letters = []
        self._streams = defaultdict(list)  # by sender and key
        self._last_read = {}  # by receiver, key and sender: the letter, and whether an error has come since

    def write(self, sender, key):
        stream = self._streams[sender, key]
        stream.append(Letter(sender, key, len(stream)))
        self.letters.append(stream[-1])
        return stream[-1]

    def on_received(self, receiver, key, letter, will_ack=False, is_harmless=False):
        require(letter.key == key, "order", f"{letter} came out of {key!r}")
        # On a mixed key, the word that a job was taken plainly after all can be lost with its link.
        may_repeat = (letter.may_come_again or key == MIXED) and not is_harmless
        require(may_repeat or not letter.receiver, "exactly once", f"{receiver} got {letter} after {letter.receiver}")
        letter.receiver, letter.may_come_again, letter.is_spoilt = receiver, will_ack, False
        if is_shared(key):  # one that was handed back comes after later ones
            return
        senders = self._last_read.setdefault((receiver, key), {})
        previous, was_warned = senders.get(letter.sender, (None, True))
        senders[letter.sender] = letter, False
        if previous is not None:
            require(previous.number < letter.number, "order", f"{receiver} got {letter} after {previous}")
            skipped = self._streams[letter.sender, key][previous.number + 1 : letter.number]
            missing = [each for each in skipped if each.accepted]
            require(was_warned or not missing, "no loss without an error", f"{receiver} was not told of {missing}")

    def on_receive_error(self, receiver, key):
        senders = self._last_read.get((receiver, key), {})
        for sender, (letter, _) in senders.items():
            senders[sender] = letter, True

    def on_failed_close(self, sender, key):
        for letter in self._streams[sender, key]:
            letter.excused = True

    def excuse_sender(self, sender):
        for letter in self.letters:
            letter.excused |= letter.sender == sender

    def on_closed(self, sender):
        """Closing has succeeded, which promises that the receivers hold the letters, as far as the sender knows."""
        for letter in self.letters:
            is_held = letter.arrived and not letter.link.closed and (letter.key != ACKNOWLEDGED or bool(letter.results))
            letter.excused |= letter.sender == sender and is_held

    def on_reported(self, letter, is_job):
        is_early = letter.key == ACKNOWLEDGED and letter.hand_outs < 3 and not letter.results and is_job
        require(not is_early, "at least once", f"{letter} was given up after {letter.hand_outs} workers")
        letter.excused = True

    def on_worker_killed(self, letters):
        for letter in letters:
            letter.is_spoilt = "given" not in letter.gradients

    def on_left_unread(self, letters):
        """A receiver has closed, and was warned of these."""
        for letter in letters:
            letter.excused = True

    def on_answer(self, letter, answer):
        """`answer` is the letter that the gradient was computed for, "none" or "error"."""
        letter.answers += 1
        require(letter.answers == 1, "one answer", f"{letter} was answered twice")
        expected = [letter if each == "given" else each for each in letter.gradients]
        require(answer in (*expected, "error"), "one answer", f"{letter} was answered with {answer}")

    def check_that_nothing_is_lost(self):
        lost = [letter for letter in self.letters if letter.accepted and letter.receiver is None]
        require(not lost, "no loss in a cut", f"{lost[:3]} never came")

    def check_at_the_end(self):
        for letter in self.letters:
            require(letter.accepted or letter.excused or not letter.receiver, "exactly once", f"{letter} was not sent")
            is_lost = letter.accepted and (letter.receiver is None or letter.is_spoilt)
            require(not is_lost or letter.excused, "no loss without an error", f"{letter} has vanished")
            if letter.accepted and letter.may_come_again and not letter.excused:
                require(any(map(_has_left, letter.results)), "at least once", f"{letter} was never done")


def _has_left(result):
    return result is None or result.hand_outs or result.has_failed
