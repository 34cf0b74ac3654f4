"""Every stage runs the model's own `generate`, in step. Each call of a module in it is a pass through all stages."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import MismatchError
from .._torch import set_aside, without_torch_function
from ..pipeline._passes.runner import Context, Runner
from ..pipeline._passes.share import Share
from ..pipeline._schedules import forward_only
from ._cuts.partition import Place
from ._errors import SplitError, label
from ._model import ModelShare
from ._transformers import OWN_ARGUMENT, check_generation, is_cache
from ._transformers.caches import Caches, mirror, snapshot
from ._values import Indescribable, checksum, describe, outline, pack, rebuild, unpack

_CALL = "generate"
_LANE = "outputs"
_UNIFORM = ("rand", "randint", "randperm", "random", "uniform")
_SHAPED = ("multinomial", "bernoulli", "normal", "randn", "exponential", "gumbel_softmax")
_DRAWS = frozenset(name + suffix for name in (*_UNIFORM, *_SHAPED) for suffix in ("", "_", "_like"))


class Generation(TorchFunctionMode):
    """As a mode, it has the first stage draw the random numbers for all."""

    def __init__(self, share: ModelShare, context: Context) -> None:
        super().__init__()
        self._share = share
        self._context = context
        self._chain = context.chain

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._first_stages(args, kwargs)
        check_generation(self._share.model, kwargs)
        self._share.on_call = self._pass
        try:
            with self._share.running(), self:
                result = self._share.model.generate(*args, **kwargs)  # type: ignore[operator]
        finally:
            self._share.on_call = None
        tokens = getattr(result, "sequences", result)
        if len(set(self._chain.gather(_CALL, outline(tokens, _all_of)))) > 1:
            raise SplitError("the model's generate() gave other tokens on each stage. Pass all the same options")
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _DRAWS:
            return func(*args, **(kwargs or {}))
        own = func(*args, **(kwargs or {})) if self._chain.index == 0 else None
        drawn = self._chain.broadcast(_CALL, own, 0)
        return args[0].copy_(drawn) if name.endswith("_") else drawn

    def _first_stages(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """What cannot be sent, such as a streamer, is each stage's own."""
        own: dict[Any, Any] = dict(enumerate(args)) | kwargs
        sent: dict[Any, Any] = {}
        for key, value in own.items() if self._chain.index == 0 else ():
            try:
                sent[key] = _enclose(value, [])
            except Indescribable:
                sent[key] = None
        sent = self._chain.broadcast(_CALL, sent, 0)
        if self._chain.index:
            if missing := [key for key in sent if sent[key] is None and key not in own and key != OWN_ARGUMENT]:
                raise MismatchError(f"{missing[0]!r} cannot be sent, so every stage must pass it to generate()")
            streamer = {key: own[key] for key in [OWN_ARGUMENT] if key in own}
            own = {key: _open(each, []) if each else own.get(key) for key, each in sent.items()} | streamer
        return [own.pop(key) for key in list(own) if isinstance(key, int)], own

    def _pass(self, place: Place, gate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caches = [each for each in (*args, *kwargs.values()) if is_cache(each)]
        call = _ModuleCall(self._share, place, gate, caches, self._context)
        with set_aside(self):
            runner = Runner(self._context._replace(share=call, stream_for=None), [(args, kwargs)])
            runner.run(forward_only(self._context.position, 1))
            before, after = self._chain.before, self._chain.after
            message = after.recv(_CALL, _LANE) if after else call.report(runner.results[0]())
            if before:
                before.send(_CALL, message, _LANE)
            with without_torch_function():
                mirror(call.caches, unpack(message["caches"]), self._chain.index)
            return _open(message["output"], call.caches) if after else runner.results[0]()


class _ModuleCall(Share):
    """One call of a module from `generate`, as the share that a `Runner` runs."""

    def __init__(self, share: ModelShare, place: Place, gate: Any, caches: list[Any], context: Context) -> None:
        super().__init__([], None)
        self.caches = caches
        self._run = functools.partial(share.run_part, entry=place, call=functools.partial(self._watched, gate))
        self._given = caches
        self._start = snapshot(caches) if context.position.chunks > 1 else None
        self._place = place
        self._stage = context.chain.index

    def run(self, chunk: int, value: Any) -> Any:
        self._met = Caches(self._stage, self._given, self._start if chunk else None)
        self.caches = self._met.all
        return self._run(chunk, value=value, caches=self._met)

    def report(self, output: Any) -> dict[str, Any]:
        with without_torch_function():
            states, _ = self._met.end()
        if len(self.caches) > len(self._given):
            raise SplitError(
                f"{label(self._place.name)} makes its cache in the forward pass, where not all stages get it. "
                "Pass use_cache=False"
            )
        try:
            return {"output": _enclose(output, self.caches), "caches": pack(states)}
        except Indescribable as error:
            raise SplitError(f"{label(self._place.name)} returns a {error}, which cannot be sent") from None

    def _watched(self, gate: Any, *args: Any, **kwargs: Any) -> Any:
        before = outline((args, kwargs), id)
        output = gate(*args, **kwargs)
        if outline((args, kwargs), id) != before:
            raise SplitError(
                f"{label(self._place.name)} changes one of its arguments, which generate() would miss on the "
                "other stages. Return the new value, or keep it in an attribute of the layer that uses it"
            )
        return output


def _enclose(value: Any, caches: list[Any]) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def refer(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            tensors.append(each)
            return "tensor", len(tensors) - 1
        for number, cache in enumerate(caches):
            if cache is each:
                return "cache", number
        raise Indescribable(type(each).__name__)

    return pack(describe(value, refer)), tensors


def _open(enclosed: tuple[bytes, list[torch.Tensor]], caches: list[Any]) -> Any:
    description, tensors = enclosed
    return rebuild(unpack(description), lambda each: (tensors if each[0] == "tensor" else caches)[each[1]])


def _all_of(tensor: torch.Tensor) -> Any:
    return checksum(tensor) if tensor.is_floating_point() else pack(tensor.tolist())
