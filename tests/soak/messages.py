"""Values and gradients that show whether they arrived intact."""

import zlib

import numpy as np
import torch

_WEIGHTS = 3000


def make(key, sender, number, rng, trainable=False, size=None):
    """By default sizes spread evenly over the powers of two up to 128 KiB, and one in fifty is up to 3 MiB."""
    size = size or (rng.randrange(3 << 20) if rng.random() < 0.02 else int(2 ** rng.uniform(0, 17)))
    words = np.random.default_rng(rng.getrandbits(32)).bit_generator.random_raw(size // 8)
    message = {"sender": sender, "number": number, "data": torch.from_numpy(words.view(np.int64))}
    message["weights"] = torch.full((rng.randrange(1, _WEIGHTS),), float(number), requires_grad=trainable)
    message["checksum"] = _checksum(key, message)
    return message


def is_intact(key, message):
    return message["checksum"] == _checksum(key, message)


def gradient_for(message):
    """Different for every message, so that a gradient that reaches the wrong send is noticed."""
    return torch.arange(len(message["weights"]), dtype=torch.float32) + message["checksum"] % (1 << 23)


def _checksum(key, message):
    checksum = zlib.crc32(f"{key} {message['sender']} {message['number']}".encode())
    for name in ("data", "weights"):
        checksum = zlib.crc32(message[name].detach().numpy(), checksum)
    return checksum
