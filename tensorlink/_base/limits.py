"""The limits of one message, which senders and receivers both check."""

MAX_DEPTH = 64
MAX_DIMENSIONS = 64
MAX_BUFFERS = 1_000_000
MAX_LAYOUT_BYTES = 64 << 20
MAX_PAYLOAD_BYTES = 64 << 30
MAX_FRAME_BYTES = MAX_LAYOUT_BYTES + (1 << 20)

# Of the payloads that the accelerator's permits move. Its C code has the same figures.
MAX_RING_BYTES = 128 << 10
MAX_LINE_BYTES = 1 << 20
LENT_FROM_BYTES = 256 << 10  # to ZeroMQ
