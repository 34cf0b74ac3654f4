"""The limits of one message, which senders and receivers both check."""

MAX_DEPTH = 64
MAX_DIMENSIONS = 64
MAX_BUFFERS = 1_000_000
MAX_LAYOUT_BYTES = 64 << 20
MAX_PAYLOAD_BYTES = 64 << 30
MAX_FRAME_BYTES = MAX_LAYOUT_BYTES + (1 << 20)

# The largest payload that travels inside its frame: on a ring, as in native.h, and on any other link.
MAX_RING_BYTES = 128 << 10
INLINE_BYTES = 32 << 10
