"""Nested values to and from a layout and one flat payload. No sockets, and no pickle."""
