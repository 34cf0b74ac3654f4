"""The calls. Each turns its arguments into an operation of the core, and the outcome into a value."""
