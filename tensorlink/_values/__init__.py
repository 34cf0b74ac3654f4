"""Values to and from a layout and a payload. It touches tensors and memory, and knows nothing of peers."""
