"""A random program on one member. It learns of a completion only from the operation's callback, as real waits do."""

from collections import defaultdict, deque

from tensorlink import KeyConflict, PeerLost
from tensorlink._channel import Message
from tensorlink._core.core import Core
from tensorlink._core.frames import FOR_AUTOGRAD, FOR_HAND, NO_REPLY
from tensorlink._core.mailboxes import Receive
from tensorlink._core.replies import Owed
from tensorlink_server.wire.protocol import SHARED

from .checker import ACKNOWLEDGED, MIXED, is_shared, require
from .hosts import RETRY, Payload
from .versions import Versions

THREADS = ["one", "two"]


class Program:
    def __init__(self, cluster, member):
        self.member = member
        self.name = member.info.name
        self.label = member.label
        self.is_closing = False
        self.waits = {}  # each operation with what to do when it completes
        self.receives = defaultdict(deque)  # by key, in line
        self._cluster = cluster
        self._checker = cluster.checker
        self._random = cluster.world.random
        self._sends = {}  # with their letters, until they have succeeded or failed
        self._by_hand = defaultdict(deque)  # the letters whose answers are due on each "<key>:grad"
        self.owed = []
        self.taken = []  # the jobs that it took without `ack`
        self.in_hand = defaultdict(list)  # and those that each thread has yet to acknowledge on each key
        self._numbered = {}  # its letters, by key and position
        self._unnumbered = {}  # and by their sends, those that had to wait
        self.versions = Versions(cluster, self)
        self._boxes = {}

    def act(self):
        """Do one random thing."""
        actions = [self._send_somewhere, self._receive_somewhere, self._answer_one, self._cancel_one]
        actions += [self._discard, self.versions.publish, self.versions.read_somewhere, self._acknowledge]
        self._random.choices(actions, [7, 6, 3, 1, 0.2, 1, 2.5, 1.5])[0]()

    def catch_up(self):
        """Answer everything, and wait on every key."""
        while self.owed:
            self._answer_one()
        while self.in_hand:
            self._acknowledge(may_send=False)
        for key in [*self._cluster.keys_of(self.name), f"{self.name}/z"]:
            if not self.receives[key]:
                self.receive(key)
        self.versions.catch_up()

    def send(self, key, wants=None):
        letter = self._checker.write(self.label, key)
        wants = self._random.choice([NO_REPLY, FOR_AUTOGRAD, FOR_HAND]) if wants is None else wants
        payload = Payload(letter, inline=self._random.choice([b"", None]))
        send, slot = self.member.step(Core.send, key, wants, b"layout", payload, payload.size)
        if wants == FOR_HAND and (send is None or send.error is None):
            self._by_hand[key + ":grad"].append(letter)
        if send is None:
            self._cluster.count("sent at once")
            self._numbered[key, self.member.core.outboxes[key].admitted] = letter
            self._on_accepted(letter, slot)
            return letter
        self._sends[send], self._unnumbered[send] = (letter, slot), letter
        if send.done:
            self._on_sent(send)
        else:
            self.wait(send, self._on_sent)
        return letter

    def collect_error(self, operation):
        """It excuses the letters that it names, and no others."""
        loss = operation.loss
        error = self.member.step(Core.collect_error, operation)
        self.note_sends()
        for number in error.messages if isinstance(error, PeerLost) else ():
            letter = self._numbered[(loss or operation.box).key.removesuffix(":grad"), number]
            self._checker.on_reported(letter, is_job="died with a worker" in str(error))
        return error

    def note_sends(self):
        for send, letter in list(self._unnumbered.items()):
            self._numbered[send.box.key, send.position] = letter
            letter.has_failed = send.has_failed or send.cancelled
            if letter.has_failed or letter.hand_outs:
                del self._unnumbered[send]

    def receive(self, key):
        receive = Receive(key)
        if is_shared(key):
            receive.kind = SHARED
            receive.will_ack = key == ACKNOWLEDGED or (key == MIXED and self._random.random() < 0.5)
            receive.owner = self._random.choice(THREADS)
        box = self.member.core.mailboxes.get(key) if self._random.random() < 0.7 else None
        if box is not None and not self.receives[key] and self._take_without_the_core(box, receive):
            return
        if box is None or not box.try_post(receive):
            self.member.step(Core.receive, receive)
        self.receives[key].append(receive)
        self.wait(receive, self._on_ready)

    def _take_without_the_core(self, box, receive):
        if (message := box.peek(receive, 0)) is None:
            return False
        if not box.try_take(receive, message, owed := Owed(box, message, "thread") if message.wants else None):
            return False
        self._cluster.count("taken without the core")
        if self._random.random() < 0.1:  # an interrupt
            self.member.step(Core.abandon, receive)
            require(box.messages[0] is message, "order", f"{self.label} did not get back what it had put back")
            return True
        self._note_mailbox(box)
        self._on_taken(receive, message, owed)
        return True

    def close(self):
        """As `close()` does. A flush that takes too long is an error, which excuses what it has not delivered."""
        self.is_closing = True
        self.versions.end_blocking_calls()
        self.waits.clear()
        for send, (letter, _) in self._sends.items():
            letter.accepted = not send.has_failed and not send.cancelled  # closing lifts the limit, and these go too
        flush = self.member.step(Core.flush)
        self.wait(flush, self._on_flushed)
        flush.callbacks.append(lambda _: self._checker.on_closed(self.label))
        if flush.done:
            self._checker.on_closed(self.label)
        return flush

    def give_up_flush(self, flush):
        if self.waits.pop(flush, None):
            self._on_flushed(flush)

    def wait(self, operation, on_done):
        self.waits[operation] = on_done
        if not operation.callbacks:
            operation.callbacks.append(self._wake)
        if operation.done:
            self._wake(operation)
        else:
            self.member.step(Core.watch, operation)

    def _wake(self, operation):
        self.member.after(self._cluster.world.latency(), self._attend, operation)

    def _attend(self, operation):
        if operation.done and (on_done := self.waits.pop(operation, None)):
            on_done(operation)

    def _send_somewhere(self):
        self.send(self._random.choice(self._cluster.steady_keys(except_of=self.name)))

    def _receive_somewhere(self):
        key = self._random.choice(self._cluster.keys_of(self.name))
        if len(self.receives[key]) < 3:
            self.receive(key)

    def _cancel_one(self):
        candidates = [each for each in self.waits if each in self._sends or isinstance(each, Receive)]
        candidates = [each for each in candidates if each not in self.versions.calls]
        if not candidates:
            return
        operation = self._random.choice(candidates)
        if operation in self._sends:
            self.member.step(Core.cancel_send, operation)
        elif not operation.key.endswith(":grad"):
            self.member.step(Core.abandon, operation)
            self.receives[operation.key].remove(operation)
            del self.waits[operation]

    def _discard(self):
        key = self._random.choice(self._cluster.steady_keys(except_of=self.name))
        box = self.member.core._outboxes.boxes.get(key)
        queued = [*box.unsent, *box.blocked] if box else []
        if not any(
            send.slot and send.slot.wants == FOR_HAND for send in queued
        ):  # whose answers this program has asked for already
            letters = [send.payload.content for send in queued]
            require(self.member.step(Core.discard, key) == len(letters), "exactly once", f"{letters} were miscounted")
            for letter in letters:
                letter.accepted, letter.excused = False, letter.hand_outs > 0  # a job that had come back
                letter.gradients.add("none")

    def _acknowledge(self, may_send=True):
        if self.in_hand:
            thread, key = self._random.choice(list(self.in_hand))
            jobs, result = self.in_hand.pop((thread, key)), None
            if may_send and self._random.random() < 0.7:
                result = self.send(self._random.choice(self._cluster.steady_keys(except_of=self.name)), NO_REPLY)
            require(self.member.step(Core.ack, thread, key) == len(jobs), "at least once", f"{jobs} were miscounted")
            for job in jobs:
                job.results.append(result)
            self._cluster.count("acknowledged")

    def _answer_one(self):
        if self.owed:
            owed, letter = self.owed.pop(self._random.randrange(len(self.owed)))
            letter.gradients.add(answer := self._random.choice(["given", "given", "none"]))
            if answer == "given":
                self.member.step(Core.reply, owed, b"layout", Payload(letter), 100)
            else:
                self.member.step(Core.decline, owed)

    def _on_sent(self, send):
        letter, slot = self._sends[send]
        key = letter.key
        if send.error is not None:
            self.collect_error(send)
            if not send.has_failed and not send.cancelled:  # no receiver yet; wait for a replacement
                self.wait(send, self._on_sent)
                return
            if letter in self._by_hand[key + ":grad"]:
                self._by_hand[key + ":grad"].remove(letter)
        else:
            self._on_accepted(letter, slot)
        del self._sends[send]

    def _on_accepted(self, letter, slot):
        letter.accepted = True
        if slot is not None and slot.wants == FOR_HAND:
            self.receive(letter.key + ":grad")
        elif slot is not None:  # as a backward pass, which may begin after the gradient has come
            self.member.after(self._cluster.world.latency(), self._await_gradient, slot, letter)

    def _await_gradient(self, slot, letter):
        if not self.is_closing:
            self.wait(slot, lambda _: self._on_gradient(slot, letter))

    def _on_gradient(self, slot, letter):
        if slot.error is None:
            self._checker.on_answer(letter, _content_of(slot.message))
            return
        self.collect_error(slot)
        if slot.is_settled:
            self._checker.on_answer(letter, "error")
        else:
            self._await_gradient(slot, letter)

    def _on_ready(self, receive):
        """Receives are finished in the order of their line, so that the order of their values means something."""
        line = self.receives[receive.key]
        while receive in line:
            first = line.popleft()
            self.waits.pop(first, None)
            if first.done:
                self._finish(first)
            else:  # the one behind it has failed
                self.member.step(Core.abandon, first)
                self.receive(first.key)

    def _finish(self, receive):
        key, entry = receive.key, receive.peek()
        self._note_mailbox(receive.box)
        if not isinstance(entry, Message):
            self._on_receive_error(key, self.collect_error(receive), is_gap=entry is not None)
            return
        if self._random.random() < 0.1:  # an interrupt, and another try
            self.member.step(Core.take, receive, entry, Owed(receive.box, entry, "thread") if entry.wants else None)
            self.member.step(Core.put_back, receive)
            require(receive.peek() is entry, "order", f"{self.label} did not get back what it had put back")
        owed = Owed(receive.box, entry, "thread") if entry.wants else None
        self.member.step(Core.take, receive, entry, owed)
        self._on_taken(receive, entry, owed)

    def _on_taken(self, receive, entry, owed):
        key = receive.key
        if key.endswith(":grad"):
            self._checker.on_answer(self._next_by_hand(key), _content_of(entry))
            return
        letter = entry.payload.content
        if letter.receiver:
            self._cluster.count("done again")
        self._checker.on_received(self.label, key, letter, receive.will_ack, self._cluster.is_harmless)
        if is_shared(key):
            (self.in_hand[receive.owner, key] if receive.will_ack else self.taken).append(letter)
        self._cluster.on_read(key)
        if owed is not None:
            self.owed.append((owed, letter))

    def _note_mailbox(self, box):
        if self._boxes.setdefault(box.key, box) is not box:  # it has forgotten the key's past
            self._boxes[box.key] = box
            self._checker.on_receive_error(self.label, box.key)

    def _next_by_hand(self, key):
        """Sends that have had no effect are not answered."""
        ineffective = [letter for send, (letter, _) in self._sends.items() if send.done and not send.admitted]
        ineffective += [letter for send, (letter, _) in self._sends.items() if send.cancelled]
        letter = next((each for each in self._by_hand[key] if each not in ineffective), None)
        require(letter is not None, "one answer", f"{self.label} got an answer too many on {key!r}")
        self._by_hand[key].remove(letter)
        return letter

    def _on_receive_error(self, key, error, is_gap):
        if not key.endswith(":grad"):
            if not isinstance(error, KeyConflict):  # as there is while a dead predecessor holds the key
                self._checker.on_receive_error(self.label, key)
        elif is_gap:
            self._checker.on_answer(self._next_by_hand(key), "error")
        else:
            self.member.after(RETRY, lambda: self.is_closing or self.receive(key))

    def _on_flushed(self, flush):
        core = self.member.core
        if flush.error is not None or not flush.done:
            for key in flush.undelivered():
                self._checker.on_failed_close(self.label, key)
            self._checker.on_closed(self.label)  # the rest may have found a receiver since the flush gave up
        self.taken.clear()  # a worker that says goodbye has finished
        farewell = self.member.step(Core.leave, None)
        boxes = [core._mailboxes.boxes[key] for key, _ in core.unread() if not key.endswith(":grad")]
        self._checker.on_left_unread(each.payload.content for box in boxes for each in box.mail())
        self.wait(farewell, self._on_left)
        self.member.after(1.0, self._on_left, farewell)

    def _on_left(self, _):
        self.waits.clear()
        self.member.kill()
        self._cluster.on_gone(self)


def _content_of(reply):
    return reply.payload.content if reply is not None and reply.layout else "none"
