"""The rules of one member, as a state machine. It touches no socket, thread, clock or tensor."""
