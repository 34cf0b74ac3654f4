"""Links between clients. They touch sockets and payloads, and never look inside a frame."""
