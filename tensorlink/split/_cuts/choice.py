"""Where the parts begin: as the caller says, or balanced by parameter bytes."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import is_compiled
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


def choose_cuts(model: nn.Module, parts: int) -> list[str]:
    """Between repeated blocks if there are enough of them, and otherwise between any modules."""
    if parts == 1:
        return []
    coarse = list(_pieces(model, "", model, size_of(model.parameters()) // parts))
    blocks = [name for name, piece in coarse if is_entry(model, name) and _parameters(piece)]
    fine = list(_pieces(model, "", model, None))
    for pieces, allowed in [(coarse, blocks[1:]), (coarse, dict(coarse)), (fine, dict(fine))]:
        runs = _runs(pieces, set(allowed))
        if len(runs) >= parts:
            names = list(runs)
            return [names[start] for start in _balanced([size_of(each) for each in runs.values()], parts)]
    raise ValueError(f"the model has too few modules with parameters for {parts} parts. Use fewer, or pass at=")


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


def _runs(pieces: list[tuple[str, Any]], allowed: set[str]) -> dict[str, list[nn.Parameter]]:
    """The parameters from each place where a cut may fall to the next."""
    current: list[nn.Parameter] = []
    runs, seen = {"": current}, set()
    for name, piece in pieces:
        is_called = isinstance(piece, nn.Module) and (
            type(piece).forward is not nn.Module.forward or is_compiled(piece)
        )
        if name in allowed and is_called and current and _parameters(piece) and piece not in seen:
            current = runs[name] = []
        seen.add(piece)
        current += _parameters(piece)
    return runs


def _balanced(sizes: list[int], parts: int) -> list[int]:
    """The starts of the later parts that make the largest part smallest, and then the others most even."""
    totals = [0, *itertools.accumulate(sizes)]
    best: dict[int, tuple[int, int, list[int]]] = {0: (0, 0, [])}  # for the runs before an index
    for count in range(1, parts + 1):
        best = {
            end: min(
                (max(largest, size := totals[end] - totals[start]), squares + size * size, [*starts, start])
                for start, (largest, squares, starts) in best.items()
                if start < end
            )
            for end in range(count, len(totals))
        }
    return best[len(sizes)][2][1:]
