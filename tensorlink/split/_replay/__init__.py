"""Runs one part of an unmodified model. `passes` explains how."""
