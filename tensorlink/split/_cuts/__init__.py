"""Where a model is cut, and what falls to each part. All stages work this out alike, before any call."""
