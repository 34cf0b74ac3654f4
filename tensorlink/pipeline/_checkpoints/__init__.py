"""`Stage.save` and `Stage.load`. docs/long-runs.md gives the format, which every later release must go on reading."""
