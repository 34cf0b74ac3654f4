"""Where the parts begin: as the caller says, or balanced by parameter bytes or by work."""

import difflib
import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import is_compiled
from .._transformers import active_part
from .order import is_list, members_in_order


def size_of(parameters: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in set(parameters))


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def is_entry(model: nn.Module, name: str) -> bool:
    """Whether the module is one of a list."""
    return bool(name) and is_list(model.get_submodule(name.rpartition(".")[0]))


def check_cuts(model: nn.Module, at: Any, parts: int) -> list[str]:
    at = [at] if isinstance(at, str) else at
    if not isinstance(at, Sequence) or not all(isinstance(name, str) for name in at):
        raise TypeError(f"at must be a list of the names of submodules, not {at!r:.80}")
    modules = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    for name in at:
        if name not in modules:
            nearest = [each for each in modules if each.endswith(f".{name}")][:3]
            nearest = nearest or difflib.get_close_matches(name, modules, cutoff=0)
            raise ValueError(f"the model has no submodule {name!r}. The nearest are {', '.join(map(repr, nearest))}")
        for outer in (each for each in modules if name.startswith(f"{each}.") and is_compiled(modules[each])):
            raise ValueError(f"{name!r} is inside {outer!r}, which is compiled. Compile its blocks one by one instead")
    if len(at) != parts - 1:
        raise ValueError(f"at must name {parts - 1} submodules, one for each part after the first, not {len(at)}")
    cuts = [_first_to_run(name, modules[name]) for name in at]
    for one, other in itertools.combinations(cuts, 2):
        if modules[one] is modules[other]:
            raise ValueError(f"at names one module twice, as {one!r} and {other!r}")
        parent = modules.get(one.rpartition(".")[0], model)
        siblings = list(parent.children()) if isinstance(parent, nn.Sequential) else []
        is_before = modules[other] in siblings and siblings.index(modules[other]) < siblings.index(modules[one])
        if is_before or one.startswith(f"{other}."):
            raise ValueError(f"at must be in the order in which the modules run, but {other!r} runs before {one!r}")
    return cuts


def check_shares(shares: Any, balance: Any, num_stages: int, at: Any) -> list[float]:
    if balance not in ("bytes", "compute"):
        raise ValueError(f"balance must be 'bytes' or 'compute', not {balance!r:.80}")
    if at is not None and (shares is not None or balance != "bytes"):
        raise ValueError("at= says where the cuts fall, so leave out shares= and balance=")
    if shares is None:
        return [1.0] * num_stages
    if not isinstance(shares, Sequence) or not all(isinstance(each, numbers.Real) for each in shares):
        raise TypeError(f"shares must be a list of numbers, one for each stage, not {shares!r:.80}")
    if len(shares) != num_stages or not all(0 < each < math.inf for each in shares):
        raise ValueError(f"shares must be {num_stages} positive numbers, one for each stage, not {shares!r:.80}")
    return [float(each) for each in shares]


def choose_cuts(model: nn.Module, shares: Sequence[float], balance: str) -> list[str]:
    """For a part of each share: between repeated blocks if there are enough of them, or else between any modules."""
    if (parts := len(shares)) == 1:
        return []
    coarse = list(_pieces(model, "", model, int(size_of(model.parameters()) * min(shares) / sum(shares))))
    blocks = [name for name, piece in coarse if is_entry(model, name) and _parameters(piece)]
    # The head of a small language model is as much work as all its blocks, so it may be a stage by itself.
    after = coarse[list(dict(coarse)).index(blocks[-1]) + 1 :] if blocks and balance == "compute" else []
    head = [name for name, _ in sorted(after, key=lambda each: _work_of([each[1]]))[-1:]]
    fine = list(_pieces(model, "", model, None))
    for pieces, allowed in [(coarse, blocks[1:] + head), (coarse, dict(coarse)), (fine, dict(fine))]:
        runs = _runs(pieces, set(allowed))
        if len(runs) >= parts:
            sizes = [_work_of(each) if balance == "compute" else _bytes_of(each) for each in runs.values()]
            return [list(runs)[start] for start in _balanced(sizes, shares)]
    raise ValueError(f"the model has too few modules with parameters for {parts} parts. Use fewer, or pass at=")


def _bytes_of(pieces: list[Any]) -> int:
    return size_of(parameter for piece in pieces for parameter in _parameters(piece))


def _work_of(pieces: list[Any]) -> int:
    """The multiplications for one token: one for each weight that it meets. A table is only looked up."""
    modules = [module for piece in pieces if isinstance(piece, nn.Module) for module in piece.modules()]
    used = (each for each in modules if not isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return sum(int(weight.numel() * active_part(each)) for each in used for weight in each.parameters(recurse=False))


def _first_to_run(name: str, module: nn.Module) -> str:
    """A list is never called, so a cut at it is a cut at its first entry."""
    if type(module) is nn.ModuleList and len(module):
        return _first_to_run(f"{name}.0", module[0])
    if type(module).forward is nn.Module.forward and not is_compiled(module):
        raise ValueError(f"{name!r} has no forward, so no stage can begin at it. Name a module that is called")
    return name


def _parameters(piece: Any) -> list[nn.Parameter]:
    return list(piece.parameters()) if isinstance(piece, nn.Module) else [piece]


def _pieces(model: nn.Module, prefix: str, module: nn.Module, fair_share: int | None) -> Iterator[tuple[str, Any]]:
    """Blocks, and the smallest modules around them. Without `fair_share`, blocks are taken apart too."""
    members = members_in_order(module)
    sizes = [size_of(_parameters(member)) for _, member in members]
    for (key, member), size in zip(members, sizes, strict=True):
        name = joined(prefix, key)
        is_whole = not isinstance(member, nn.Module) or is_compiled(member) or not any(True for _ in member.children())
        if not is_whole and fair_share is not None:
            has_list = any(map(is_list, member.modules()))
            is_repeated = sizes.count(size) > 1
            is_whole = not has_list or (is_entry(model, name) and (is_repeated or size <= fair_share))
        if is_whole:
            yield name, member
        else:
            yield from _pieces(model, name, member, fair_share)


def _runs(pieces: list[tuple[str, Any]], allowed: set[str]) -> dict[str, list[Any]]:
    """The pieces with parameters, from each place where a cut may fall to the next."""
    current: list[Any] = []
    runs, seen = {"": current}, set()
    for name, piece in pieces:
        is_called = isinstance(piece, nn.Module) and (
            type(piece).forward is not nn.Module.forward or is_compiled(piece)
        )
        if name in allowed and is_called and current and _parameters(piece) and piece not in seen:
            current = runs[name] = []
        seen.add(piece)
        current += [piece] if _parameters(piece) else []
    return runs


def _balanced(sizes: list[int], shares: Sequence[float]) -> list[int]:
    """The starts of the later parts that make the largest load for a share smallest, and then the others most even."""
    totals = [0, *itertools.accumulate(sizes)]
    best: dict[int, tuple[float, float, list[int]]] = {0: (0, 0, [])}  # for the runs before an index
    for count, share in enumerate(shares, 1):
        best = {
            end: min(
                (
                    max(largest, load := (totals[end] - totals[start]) / share),
                    squares + share * load**2,
                    [*starts, start],
                )
                for start, (largest, squares, starts) in best.items()
                if start < end
            )
            for end in range(count, len(totals))
        }
    return best[len(sizes)][2][1:]
