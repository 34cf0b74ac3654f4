"""What servers and clients share: the protocol, addresses, secrets and sockets. It imports nothing else of ours."""
