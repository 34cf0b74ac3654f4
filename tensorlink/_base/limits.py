"""The limits of one message, which senders and receivers both check."""

MAX_DEPTH = 64
MAX_DIMENSIONS = 64
MAX_BUFFERS = 1_000_000
MAX_LAYOUT_BYTES = 64 << 20
MAX_PAYLOAD_BYTES = 64 << 30
MAX_FRAME_BYTES = MAX_LAYOUT_BYTES + (1 << 20)

CHUNK_BYTES = 512 << 10  # of a published value, as it passes from one reader to the next

# The largest payloads that travel inside their frames. The accelerator has the same figures.
MAX_RING_BYTES = 128 << 10  # on a ring
MAX_LINE_BYTES = 1 << 20  # what a channel takes from ZeroMQ by itself
INLINE_BYTES = 32 << 10  # otherwise
