"""Clusters of real protocol cores and the real matching core, on a fake clock and a fake network.

Everything follows from one seed. `python -m tests.core.simulation SEED` replays a run and prints each step.
"""
