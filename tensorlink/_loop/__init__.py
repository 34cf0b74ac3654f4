"""The lock, the poller and signals. It owns the threads, and does not know what its descriptors carry."""
