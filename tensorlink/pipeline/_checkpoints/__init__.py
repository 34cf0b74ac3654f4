"""`Stage.save` and `Stage.load`. docs/checkpoints.md gives the format, which every later release must go on reading."""
