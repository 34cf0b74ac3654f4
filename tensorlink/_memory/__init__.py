"""Pools, payloads and copying. It touches raw memory, and knows nothing of tensors or peers."""
