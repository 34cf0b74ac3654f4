"""Values and gradients that show whether they arrived intact."""

import zlib

import numpy as np
import torch

_WEIGHTS = 3000
# Bytes of data and counts of weights. They recur, so that a link knows their layouts, and all fit in a ring.
_USUAL_SIZES = [(0, 1), (64, 256), (5000, 7), (100 << 10, _WEIGHTS)]


def make(key, sender, number, rng, trainable=False, size=None, usual=0.0):
    """The share `usual` have one of a few sizes.

    The others spread evenly over the powers of two up to 128 KiB, and one in fifty of them is up to 3 MiB.
    """
    count = rng.randrange(1, _WEIGHTS)
    if size is None and rng.random() < usual:
        size, count = rng.choice(_USUAL_SIZES)
    elif size is None:
        size = rng.randrange(3 << 20) if rng.random() < 0.02 else int(2 ** rng.uniform(0, 17))
    words = np.random.default_rng(rng.getrandbits(32)).bit_generator.random_raw(size // 8)
    message = {"sender": sender, "number": number, "data": torch.from_numpy(words.view(np.int64))}
    message["weights"] = torch.full((count,), float(number), requires_grad=trainable)
    message["checksum"] = _checksum(key, message)
    return message


def is_intact(key, message):
    return message["checksum"] == _checksum(key, message)


def gradient_for(message):
    """Different for every message, so that a gradient that reaches the wrong send is noticed."""
    return torch.arange(len(message["weights"]), dtype=torch.float32) + message["checksum"] % (1 << 23)


def result_for(message):
    """What a service returns. Its gradient also depends on the message, so a pass through the wrong graph shows."""
    return ~message["data"], message["weights"] * _factor(message), message["checksum"]


def is_result_for(message, result):
    data, weights, checksum = result_for(message)
    return torch.equal(result[0], data) and torch.equal(result[1], weights) and result[2] == checksum


def gradient_through_call(message):
    """That of the weights, when the result's weights are given `gradient_for(message)`."""
    return gradient_for(message) * _factor(message)


def _factor(message):
    return 2 + message["checksum"] % 1021


def _checksum(key, message):
    checksum = zlib.crc32(f"{key} {message['sender']} {message['number']}".encode())
    for name in ("data", "weights"):
        checksum = zlib.crc32(message[name].detach().numpy(), checksum)
    return checksum
