"""Carries out a schedule: the forward and backward passes of a call's micro-batches."""
