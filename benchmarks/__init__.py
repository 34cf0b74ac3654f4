"""Times tensorlink beside gloo, mpi4py and torch RPC, between two processes on this host."""
