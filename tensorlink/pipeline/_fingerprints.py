"""A few numbers that tell whether two tensors are the same, where keeping or sending one would cost too much."""

import torch

from ._sharded import local, norms

_SAMPLES = 251


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """The norm of this rank's share, and some of its elements."""
    elements = local(tensor.detach())
    if elements.layout is not torch.strided or elements.is_nested:
        elements = (elements.coalesce() if elements.is_sparse else elements).values()
    flat = elements.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1].cpu()
    sample = torch.view_as_real(sample.resolve_conj()).flatten() if sample.is_complex() else sample
    return torch.cat([torch.tensor(norms([flat]), dtype=torch.float64, device="cpu"), sample.double()])


def are_alike(one: torch.Tensor, other: torch.Tensor, tolerance: float) -> bool:
    """Whether two fingerprints differ by no more than rounding."""
    if one.shape != other.shape or not torch.equal(one.isfinite(), other.isfinite()):
        return False
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return all((one[part] - other[part]).norm() <= tolerance * one[part].norm() for part in (slice(1), slice(1, None)))
