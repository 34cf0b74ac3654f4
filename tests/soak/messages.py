"""Values and gradients that show whether they arrived intact."""

import zlib

import numpy as np
import torch

_WEIGHTS = 3000
_SENDER_BYTES = 16


def make(key, sender, number, rng, trainable=False, size=None):
    """By default sizes spread evenly over the powers of two up to 128 KiB, and one in fifty is up to 3 MiB."""
    size = size or (rng.randrange(3 << 20) if rng.random() < 0.02 else int(2 ** rng.uniform(0, 17)))
    words = np.random.default_rng(rng.getrandbits(32)).bit_generator.random_raw(size // 8)
    message = {"sender": sender, "number": number, "data": torch.from_numpy(words.view(np.int64))}
    message["weights"] = torch.full((rng.randrange(1, _WEIGHTS),), float(number), requires_grad=trainable)
    message["checksum"] = _checksum(key, message)
    return message


def fold(message):
    """As one tensor, which is what the accelerator takes."""
    sender = np.frombuffer(message["sender"].encode().ljust(_SENDER_BYTES), np.int64).tolist()
    head = torch.tensor([message["number"], message["checksum"], len(message["data"]), *sender])
    return torch.cat([head, message["data"], message["weights"].long()])


def unfold(tensor):
    head, rest = tensor[: 3 + _SENDER_BYTES // 8], tensor[3 + _SENDER_BYTES // 8 :]
    number, checksum, length = head[:3].tolist()
    sender = head[3:].numpy().tobytes().decode().strip()
    weights = rest[length:].float()
    return {"sender": sender, "number": number, "data": rest[:length], "weights": weights, "checksum": checksum}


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
