"""Any two clients that can reach each other: ZeroMQ over TCP. Every pair of processes also meets this way."""
