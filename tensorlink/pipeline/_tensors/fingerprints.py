"""A few numbers that tell whether two tensors are the same, where keeping or sending one would cost too much."""

import torch

from .sharded import local

_SAMPLES = 251


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """The norm of this rank's share, and some of its elements."""
    elements = local(tensor.detach())
    if elements.layout is not torch.strided or elements.is_nested:
        elements = (elements.coalesce() if elements.is_sparse else elements).values()
    flat = (torch.view_as_real(elements.resolve_conj()) if elements.is_complex() else elements).reshape(-1)
    wide = torch.float64 if flat.dtype is torch.float64 else torch.float32
    norm = torch.linalg.vector_norm(flat.float() if flat.element_size() == 1 else flat, dtype=wide)
    return torch.cat([norm[None], flat[:: len(flat) // _SAMPLES | 1].to(norm.dtype)])


def are_alike(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    """Whether two fingerprints differ by no more than rounding."""
    if torch.equal(one, other):
        return True
    if one.shape != other.shape or not torch.equal(one.isfinite(), other.isfinite()):
        return False
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return all((one[part] - other[part]).norm() <= tolerance * one[part].norm() for part in (slice(1), slice(1, None)))
