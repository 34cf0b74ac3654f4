"""Which part each module, parameter and buffer belongs to. All stages work this out alike, before any call."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import nn

from ..._torch import is_compiled
from .choice import is_entry, joined, size_of
from .order import is_list, members_in_order


@dataclass
class ModulePlace:
    """A module that a pass takes note of: a unit, which has no cut inside, or one of the modules around the units."""

    name: str
    module: nn.Module
    is_unit: bool
    part: int  # the first that it belongs to
    is_landmark: bool  # whether reaching it proves that the earlier parts are done
    cut: int | None = None  # the part that begins here


class Partition:
    def __init__(self, model: nn.Module, cuts: list[str], num_stages: int) -> None:
        self.cuts = cuts
        self.num_stages = num_stages
        self.places: dict[nn.Module, ModulePlace] = {}
        self._model = model
        self._part = 0
        self._parts: dict[torch.Tensor, set[int]] = defaultdict(set)
        self._contents: list[list[str]] = [[] for _ in range(len(cuts) + 1)]
        self._visit("", model)
        named = itertools.chain(model.named_parameters(), model.named_buffers())
        everywhere = range(num_stages)
        self.holders = {name: {part % num_stages for part in self._parts[each] or everywhere} for name, each in named}
        sizes = [
            size_of(each for name, each in model.named_parameters() if stage in self.holders[name])
            for stage in everywhere
        ]
        self.plan = SplitPlan(cuts, [[*itertools.chain(*self._contents[i::num_stages])] for i in everywhere], sizes)
        self._parts.clear()  # it would keep the other stages' weights alive

    def _visit(self, name: str, module: nn.Module) -> None:
        cut = self.cuts.index(name) + 1 if name in self.cuts else None
        first = self._part = cut or self._part
        if cut and module in self.places:
            raise ValueError(f"no stage can begin at {name!r}, since it is also {self.places[module].name!r}")
        is_unit = not self._is_open(name, module)
        is_repeated = is_entry(self._model, name) or any(map(is_list, module.modules()))
        is_landmark = bool(cut) or (is_repeated and any(True for _ in module.parameters()))
        place = self.places.setdefault(module, ModulePlace(name, module, is_unit, first, is_landmark, cut))
        place.is_unit &= is_unit
        if is_unit:
            self._contents[first].append(name)
            # Tables that nothing learns or saves, such as rotary frequencies, stay on every stage.
            for tensor in (*module.parameters(), *module.buffers()) if module.state_dict() else ():
                self._parts[tensor].add(first)
            return
        members = members_in_order(module)
        for key, member in members:
            if isinstance(member, nn.Module):
                self._visit(joined(name, key), member)
            else:
                self._parts[member].add(self._part)
                self._contents[self._part].append(joined(name, key))
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if key not in dict(members):
                self._parts[tensor].update(range(first, self._part + 1))

    def _is_open(self, name: str, module: nn.Module) -> bool:
        if not name or any(cut.startswith(f"{name}.") for cut in self.cuts):
            return True
        if is_compiled(module):
            return False
        is_looped_over = type(module) is nn.Sequential and not is_entry(self._model, name)
        return is_looped_over or type(module).forward is nn.Module.forward


@dataclass(repr=False)
class SplitPlan:
    """What `stage.plan` is."""

    at: list[str]
    modules: list[list[str]]  # for each stage
    sizes: list[int]  # of each stage's parameters, in bytes
    _borrowed: dict[int, list[str]] = field(default_factory=dict, compare=False)

    def note_loan(self, name: str, stage: int) -> None:
        self._borrowed.setdefault(stage, []).append(name)

    def __repr__(self) -> str:
        lines = []
        for stage, (names, size) in enumerate(zip(self.modules, self.sizes, strict=True)):
            loans = f"; borrows {', '.join(self._borrowed[stage])}" if stage in self._borrowed else ""
            lines.append(f"stage {stage}: {_amount(size):>10}  {', '.join(_in_ranges(names))}{loans}")
        return "\n".join(lines)


def _amount(size: int) -> str:
    unit, name = next((1 << n, name) for n, name in [(30, "GiB"), (20, "MiB"), (10, "KiB")] if size >> n or n == 10)
    return f"{size / unit:.1f} {name}"


def _in_ranges(names: list[str]) -> list[str]:
    def run_of(item: tuple[int, str]) -> object:
        parent, _, key = item[1].rpartition(".")
        return (parent, int(key) - item[0]) if key.isdecimal() else item

    runs = ([name for _, name in run] for _, run in itertools.groupby(enumerate(names), run_of))
    return [", ".join(run) if len(run) < 4 else f"{run[0]} to {run[-1]}" for run in runs]
