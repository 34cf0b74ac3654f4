"""The rules of one member for all that is rare, as a state machine. It touches no socket, thread, clock or tensor."""
