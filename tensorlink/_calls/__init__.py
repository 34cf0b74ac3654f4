"""The calls. Each turns its arguments into an operation of the protocol, and the outcome into a value."""
