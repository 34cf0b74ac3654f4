"""What a model keeps in its attributes while it generates, such as a position or a cache of its own.

The first stage has the true values. The last stage, which has seen every unit's changes, reports a pass's to it.
Whatever has changed once, there or in `generate` itself, goes along with every later pass.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..._torch.replay import BUFFERS, forward_hooks, next_hook_number
from .._cuts.choice import is_entry
from .._errors import SplitError, label
from .._model import ModelShare
from .._placeholders import is_foreign
from .._replay.code import names_read_by, names_set_by
from .._replay.snapshots import ObjectChange, ObjectPath, Snapshot, repeat
from .._transformers.capturing import INSTALLED, is_capturing_hook
from .._values import Find, Indescribable, Refer, describe, is_from_library, package_of, rebuild, version
from .flags import Flags


class ModelState:
    def __init__(self, share: ModelShare) -> None:
        model = share.model
        self.flags = Flags(model)
        self._model = model
        self._registered = share.holdings.names
        custom = [each for each in model.modules() if not is_from_library(type(each))]
        # A library's blocks keep nothing from one pass to the next, and they are too many to look at for each token.
        large = [each.module for each in share.places.values() if not is_entry(model, each.name)]
        large = [each for each in large if package_of(type(each)) != "torch"]
        self.roots: dict[Any, Any] = dict(enumerate([*dict.fromkeys([*custom, *large]), *share.configs.all]))
        self._deep = range(len(custom))
        kinds: set[Any] = {type(each) for each in custom}
        self._names = frozenset().union(*map(names_read_by, kinds))
        # Such a `generate` would overwrite another's state, at a time when no pass could put that right.
        self.is_set_by_generate = not self._names.isdisjoint(names_set_by(type(model), "generate", kinds))
        self._buffers = {  # which stay with the stages that hold them
            (number, BUFFERS, key)
            for number, each in enumerate(custom)
            for key, buffer in each.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) in self._registered
        }
        self._custom = custom
        self._shared: dict[ObjectPath, bool] = {}  # each with whether it has only been changed in place
        self._seen: Snapshot | None = None
        self._first_hook = 0
        self._hooks: list[Any] = []

    def snapshot(self, arguments: Any = None) -> Snapshot:
        if arguments is None:
            return Snapshot(self.roots, self._deep, self._registered)
        return Snapshot(self.roots | {"arguments": arguments}, [*self._deep, "arguments"], self._registered)

    def begin(self) -> None:
        """On the first stage. What the program has changed between calls, it has changed on every stage."""
        self._seen, self._first_hook = self.snapshot(), next_hook_number()

    def buffers(self) -> list[tuple[str, Any, int]]:
        """Those of the modules that may keep a request's state in one, each with its name and version."""
        named = (each for module in self._custom for each in module.named_buffers(recurse=False))
        return [(name, buffer, version(buffer)) for name, buffer in named if not is_foreign(buffer)]

    def share(self, changed: list[tuple[ObjectPath, bool]]) -> None:
        for path, is_in_place in changed:
            if path[0] != "arguments" and not self._stays(path):
                self._shared[path] = is_in_place and self._shared.get(path, True)

    def news(self, refer: Refer) -> Any:
        """On the first stage, before a pass and at the end of a call."""
        assert self._seen is not None
        if changed := self._seen.changed():
            self.share(changed)
            self._seen = self.snapshot()
        news = self.flags.changes(), self.describe(self._seen, list(self._shared.items()), refer)
        return news if any(news) else None

    def catch_up(self, news: Any, find: Find) -> None:
        if news:
            self.flags.apply(news[0])
            repeat(self.roots, news[1], find)

    def describe(self, snapshot: Snapshot, changed: list[tuple[ObjectPath, bool]], refer: Refer) -> list[ObjectChange]:
        changes, paths = [], {path for path, _ in changed}
        for path, is_in_place in changed:
            is_covered = any(path[:length] in paths for length in range(1, len(path)))
            if is_covered or self._stays(path):
                continue
            try:
                changes.append(snapshot.describe(path, is_in_place, refer))
            except Indescribable as error:
                # Unless `forward` reads it, it is the affair of `generate` alone, as a streamer would be.
                if path[0] == "arguments" or (path[0] in self._deep and path[1] in self._names):
                    what = "an argument" if path[0] == "arguments" else f"the attribute {path[1]!r}"
                    raise SplitError(
                        f"in generate(), the model puts a {error} in {what}, and the other stages cannot follow "
                        "that. Use tensors and plain data, or call tensorlink.register_type"
                    ) from None
        return changes

    def new_hooks(self, called: Any, refer: Refer) -> list[Any]:
        """Those that `generate` has registered. peft does that to tell each layer which adapters a batch uses."""
        found, are_any, next_number = [], False, next_hook_number()
        for name, module in self._model.named_modules() if next_number != self._first_hook else ():
            for number, function, is_before, takes_kwargs in forward_hooks(module):
                if number < self._first_hook or number in self._hooks or is_capturing_hook(function):
                    continue
                are_any = True
                if module is called or module is self._model:  # it runs around the pass, on the first stage alone
                    continue
                is_partial = type(function) is functools.partial and is_before
                if not is_partial or package_of(peft := function.func) != "peft":  # type: ignore[attr-defined]
                    raise SplitError(
                        f"a hook was registered on {label(name)} during generate(), which the later stages would "
                        "miss. Register it before the call, on every stage"
                    )
                arguments = describe((function.args, function.keywords), refer)  # type: ignore[attr-defined]
                found.append((name, peft.__module__, peft.__name__, arguments, takes_kwargs))
        if not are_any:
            self._first_hook = next_number
        return found

    @contextlib.contextmanager
    def own_hooks(self) -> Iterator[None]:
        """Encloses a pass on the first stage. The hooks that it leaves are no news to the others."""
        first = next_hook_number()
        try:
            yield
        finally:
            if next_hook_number() != first:
                hooks = (hook for module in self._model.modules() for hook in forward_hooks(module))
                self._hooks = [each.number for each in hooks if each.number >= first or each.number in self._hooks]

    def register(self, hooks: Any, find: Find, stack: contextlib.ExitStack) -> None:
        for name, source, function, arguments, takes_kwargs in hooks:
            assert source.partition(".")[0] == "peft"
            args, keywords = rebuild(arguments, find)
            hook = functools.partial(vars(sys.modules[source])[function], *args, **keywords)
            stack.enter_context(
                self._model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=takes_kwargs)
            )

    def _stays(self, path: ObjectPath) -> bool:
        return path[-1] == INSTALLED or path in self._buffers
