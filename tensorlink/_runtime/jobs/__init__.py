"""Launched jobs: a process's place in one, and how its ranks come to share a server."""
