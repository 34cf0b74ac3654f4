"""Guesses the order in which a module's members run, from the source of its `forward`.

A wrong guess costs memory and time, but not the result: a stage borrows what it turns out to need.
"""

import ast
import functools
import inspect
import itertools
import textwrap
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._torch import child_slots

_ONLY_LOOK = ("len", "isinstance", "hasattr", "getattr", "type")
_parsing = threading.Lock()  # Python 3.11's parser fails if two threads are in it


def is_list(module: Any) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def members_in_order(module: nn.Module) -> list[tuple[str, Any]]:
    """Its submodules, with each `ModuleList` spread out, and those of its parameters that are used in one place."""
    kind: Any = type(module)
    uses = _uses_in(kind)
    members: dict[str, Any] = dict(_children(module))
    members |= {name: each for name, each in module.named_parameters(recurse=False) if uses.is_single(name)}
    ranks, rank = {}, -1
    for name in members:  # one that the source does not mention stays behind the one defined before it
        rank = ranks[name] = uses.ranks.get(name, rank)
    groups: dict[Any, list[list[tuple[str, Any]]]] = {}
    for name in sorted(members, key=ranks.__getitem__):
        entries = list(_spread(name, members[name]))
        in_step = isinstance(members[name], nn.ModuleList) and name in uses.loops
        groups.setdefault((uses.loops[name], len(entries)) if in_step else name, []).append(entries)
    return [entry for lists in groups.values() for row in zip(*lists, strict=True) for entry in row]


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, child) for name, child in child_slots(module).items() if child is not None)


def _spread(name: str, member: Any) -> Iterator[tuple[str, Any]]:
    if type(member) is not nn.ModuleList:
        yield name, member
        return
    for key, child in _children(member):
        yield from _spread(f"{name}.{key}", child)


class _Uses(ast.NodeVisitor):
    """Visits `self.name` in the order of evaluation, and follows calls of the class's own methods."""

    def __init__(self, kind: type) -> None:
        self.ranks: dict[str, int] = {}
        self.loops: dict[str, ast.AST] = {}
        self._counts: Counter[str] = Counter()
        self._next_rank = itertools.count()
        # As in `self.decoder.embed(ids)`. If the member itself is called later, that is when most of it runs.
        self._borrowed_from: set[str] = set()
        self._kind = kind
        self._loop: ast.AST | None = None
        self._followed: set[Any] = set()

    def is_single(self, name: str) -> bool:
        return self._counts[name] == 1 and name not in self.loops

    def follow(self, method: str) -> None:
        """A second call goes on to the base class, as `super()` does."""
        functions = (vars(base).get(method) for base in self._kind.__mro__)
        function = next((each for each in functions if inspect.isfunction(each) and each not in self._followed), None)
        if function is None:
            return
        self._followed.add(function)
        try:
            with _parsing:
                tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, TypeError, SyntaxError):
            return
        self.visit(tree)

    def visit_Call(self, node: ast.Call) -> None:
        if isinstance(node.func, ast.Name) and node.func.id in _ONLY_LOOK:
            return
        for argument in (*node.args, *node.keywords):
            self.visit(argument)
        if not isinstance(node.func, ast.Attribute) or _is_self(node.func.value):
            self.visit(node.func)
            if isinstance(node.func, ast.Attribute) and node.func.attr in self._borrowed_from:
                self._borrowed_from.remove(node.func.attr)
                self.ranks[node.func.attr] = next(self._next_rank)
        elif ast.unparse(node.func.value).startswith("super("):
            self.follow(node.func.attr)
        else:
            member = node.func.value
            if isinstance(member, ast.Attribute) and _is_self(member.value) and member.attr not in self.ranks:
                self._borrowed_from.add(member.attr)
            self.visit(member)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if _is_self(node.value):
            self._counts[node.attr] += 1
            self.ranks.setdefault(node.attr, next(self._next_rank))
            if self._loop is not None:
                self.loops.setdefault(node.attr, self._loop)
            self.follow(node.attr)
        elif isinstance(node.value, ast.Call):  # otherwise it only looks, as in `self.head.weight.dtype`
            self.visit(node.value)

    def visit_Compare(self, node: ast.Compare) -> None:
        if not isinstance(node.ops[0], ast.Is | ast.IsNot):
            self.generic_visit(node)

    def visit_For(self, node: ast.For) -> None:
        outer, self._loop = self._loop, self._loop or node
        self.generic_visit(node)
        self._loop = outer


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


@functools.lru_cache(maxsize=256)
def _uses_in(kind: Any) -> _Uses:
    uses = _Uses(kind)
    uses.follow("forward")
    return uses
