"""The `Stage` that `split` returns."""

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import GradientError, GroupClient, MismatchError
from .._torch import state_dict_metadata, with_state_dict_metadata
from ..pipeline._checks import MicroBatches
from ..pipeline._exchange.plan import Plan, check_steps
from ..pipeline._passes.runner import StepRunner
from ..pipeline._passes.share import Share
from ..pipeline._stage import Stage
from ._cuts.partition import Partition
from ._errors import SplitError
from ._generation import Generation
from ._generation.passes import Passes
from ._holdings import WeightHoldings
from ._model import ModelShare
from ._transformers.saving import check_saving, save_pretrained
from ._whole import WholeModel


class SplitStage(Stage):
    """One stage of a model that `split` has cut.

    Attributes:
        plan: prints each stage's modules and size. `plan.at` has the cuts, `plan.modules` the names of each stage's
            modules, and `plan.sizes` the bytes of each stage's parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        client: GroupClient,
        index: int,
        parts: Partition,
        holdings: WeightHoldings,
        **options: Any,
    ) -> None:
        self.plan = parts.plan
        self._holdings = holdings
        self._model = ModelShare(model, parts, holdings, index, options.get("loss_fn"))
        module = self._model.chunks if options.get("schedule") == "interleaved" else model
        super().__init__(module, client, index, parts.num_stages, **options)
        self.module = model
        tied = {name: each for name, each in holdings.tied().items() if not self._ties.name_of(each)}
        self._ties.declare(tied)
        self._model.take_over()
        self._whole = WholeModel(model, holdings)
        passes = Passes(self._model, self._position, self._tracer, client.name, self._compress)
        self._generation = Generation(passes, self._chain)

    def step(
        self, inputs: MicroBatches = None, targets: MicroBatches = None, weights: Sequence[float] | None = None
    ) -> torch.Tensor | None:
        """As `Stage.step`, but any stage may pass anything: the first stage's arguments count, and then the last's."""
        if self.index > 0:
            inputs = None
        if 0 < self.index < self.num_stages - 1:
            targets = weights = None
        return super().step(inputs, targets, weights)

    def forward(self, inputs: MicroBatches = None) -> list[Any] | None:
        """Run the first stage's list of micro-batches without gradients. Returns the model's outputs on the last."""
        outputs = super().forward(None if self.index else inputs)
        return outputs and [output() for output in outputs]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's `generate` on the first stage, with its arguments. Returns the same result on every stage.

        The later stages need pass nothing. Inside `serving()` they do not call it, and the first's threads may at once.
        """
        self._check_generates()
        return self._generation.generate(self._generating, args, kwargs)

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """Enter this on every stage. Inside it, any number of the first stage's threads may call `generate`.

        Their requests overlap, and one that fails or is stopped disturbs no other. At the end of its block the first
        stage lets those under way finish. The later stages work at the end of theirs, until then, with no time limit.
        """
        self._check_generates()
        return self._generation.serving(self._generating)

    def full_state_dict(self) -> dict[str, Any] | None:
        """On the first stage, a copy of the whole model's `state_dict()`, on the CPU. None on the others."""
        with self._saving("full_state_dict"):
            copies: dict[int, Any] = {}
            state = self._holdings.own_state()
            for value in state.values():
                is_tensor = isinstance(value, torch.Tensor)
                copies[id(value)] = value.detach().to("cpu", copy=self.index == 0) if is_tensor else value
            state = {key: copies[id(value)] for key, value in state.items()}
            if self._chain.after:
                state |= self._chain.after.recv("full_state_dict")
            if self._chain.before:
                self._chain.before.send("full_state_dict", state)
            self._chain.confirm("full_state_dict", self._chain.before, self._chain.after)
        if self.index:
            return None
        own = self._holdings.state()
        ordered = OrderedDict((key, state[key]) for key in {**own, **state} if key in state)
        whole: dict[str, Any] = with_state_dict_metadata(ordered, state_dict_metadata(own))
        return whole

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Called on every stage of every replica. Together they write what the unsplit model's `save_pretrained` would.

        An earlier checkpoint in the folder is replaced whole, or not at all.
        """
        check_saving(self._model.model)
        with self._saving("save_pretrained", all_replicas=True):
            if self.replica == 0:
                save_pretrained(self._model.model, self._holdings, self._chain, Path(folder))

    def _make_share(self, chunks: Sequence[nn.Module], loss_fn: Any) -> Share:
        return self._model

    def _step(
        self, inputs: MicroBatches, targets: MicroBatches, weights: list[float] | None
    ) -> tuple[Plan, StepRunner]:
        with self._running("step", (targets is not None, weights is not None)) as given:
            if self.index > 0:
                targets, weights = None if given[0][0] else targets, None if given[0][1] else weights
            elif inputs is not None and targets is None and not given[-1][0]:
                targets = [None] * len(inputs)
            return super()._step(inputs, targets, weights)

    def _forward(self, inputs: MicroBatches) -> list[Any]:
        with self._running("forward"):
            return super()._forward(inputs)

    def _check_generates(self) -> None:
        if not callable(getattr(self.module, "generate", None)):
            raise TypeError(f"{type(self.module).__name__} has no generate() method")

    @contextlib.contextmanager
    def _saving(self, call: str, all_replicas: bool = False) -> Iterator[None]:
        with self._chain.call(all_replicas=all_replicas, saves=call), torch.inference_mode(False), torch.no_grad():
            check_steps(self._chain.gather(call, self._randomness.calls["step"]))
            self._holdings.catch_up(self._chain, call)  # after an interruption, they may differ on who has a buffer
            yield

    @contextlib.contextmanager
    def _generating(self, call: str, note: Any) -> Iterator[list[Any]]:
        own = self._randomness.compare([]), note
        with self._running(call, own, ring=call == "serving" and self.num_stages > 2) as notes:
            self._randomness.compare([each for seeds, _ in notes[: self.index] for each in seeds])
            self._randomness.streams("forward", False)
            with self._randomness.apart():
                yield [note for _, note in notes]

    @contextlib.contextmanager
    def _running(self, call: str, note: Any = None, ring: bool = False) -> Iterator[list[Any]]:
        """Encloses a call in which all stages run the model. Yields every stage's `note`."""
        is_enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        # An inference tensor has no version, by which a change to it could be noticed.
        with torch.inference_mode(False), torch.set_grad_enabled(is_enabled), self._chain.call(ring=ring):
            self._model.check()
            own = self._randomness.calls["step"], self.plan.at, note
            steps, cuts, notes = zip(*self._chain.gather(call, own), strict=True)
            check_steps(steps)
            if cuts[0] != self.plan.at:
                raise MismatchError(f"the cuts are at {self.plan.at} here but at {cuts[0]} on the first stage")
            try:
                with self._holdings.call(self._chain, call):
                    yield list(notes)
            except SplitError:  # which names its module already
                raise
            except GradientError as error:
                starts = self.plan.at[(self.index - 1) % self.num_stages :: self.num_stages]
                error.args = (f"{error} (this stage begins at {', '.join(map(repr, starts)) or 'the inputs'})",)
                raise
