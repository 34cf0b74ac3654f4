"""A soak test: workers exchange checksummed values and gradients while they and their server are disrupted."""
