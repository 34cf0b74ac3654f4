"""What `from_pretrained` would give for a model, without the memory.

transformers loads a *twin* of the model, whose stored tensors are `Deferred`. So it does all its renaming, fusing,
casting, tying and initialising, and each weight can then be read by itself. Where the caller has added tokens or
adapters, the same is done to a copy of the twin, which has values only in the modules that are wanted.
"""

import collections
import contextlib
import copy
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from ..._torch import child_slots
from ...pipeline._checkpoints.party import stored_name
from .._errors import SplitError
from .._weights import named_tensors, put, values_of, without_values
from .files import ADAPTER_CONFIG, CONFIG, check_not_quantized, find
from .internals import check_version, copy_results, from_pretrained_deferred, is_never_stored
from .models import adapters_of, base_of, is_wrapped

_turn = threading.Lock()  # transformers patches torch for the whole process while it builds a model


class Pretrained:
    def __init__(self, source: str, model: nn.Module, seed: int | None) -> None:
        check_version()
        self._model, self._base, self._seed = model, base_of(model), seed
        self._trained_adapter: dict[str, torch.Tensor] | None = None
        if not (stored := find(source, CONFIG)) and find(source, ADAPTER_CONFIG):
            source = self._open_adapter(source)
            stored = find(source, CONFIG)
        elif any(each.inference_mode for each in adapters_of(model).values()):
            raise SplitError(
                f"the model's adapter is for inference, and the checkpoint {source!r} has no weights for it. "
                "Pass the adapter's own folder or name as checkpoint="
            )
        check_not_quantized(source, stored)
        self._source = source
        self._stored = type(self._base.config).from_pretrained(stored.parent) if stored else self._base.config
        self._prefix = next(f"{name}." if name else "" for name, each in model.named_modules() if each is self._base)
        self._dtype = _main_dtype(self._base)
        self._tokens: int | None = None  # how many the model has, if the checkpoint has another number
        with _turn, _random_numbers(seed):
            self._twin, frozen = self._load_twin()
            self._random_state = torch.get_rng_state()
        own = named_tensors(model)
        self._in_twin = {name: self._find_in_twin(name) for name in own}
        # `from_pretrained` thaws what a constructor freezes. If nothing else is frozen, the caller has had no say.
        self._thaws = frozen == {stored_name(name) for name, each in model.named_parameters() if not each.requires_grad}
        self._untieable = {name for pair in self._base.all_tied_weights_keys.items() for name in pair}
        self._own = {name: (id(each), each.shape) for name, each in own.items()}
        saved = model.state_dict()
        self._kept = {name for name, each in own.items() if name not in saved and not each.is_meta}

    def tensors(self, wanted: Collection[str], device: torch.device) -> dict[str, torch.Tensor]:
        """Under the model's names. Those that are not `wanted` may be on the meta device."""
        with _turn, _random_numbers(None):
            is_changed = self._tokens is not None or adapters_of(self._model)
            twin = self._changed_twin(wanted, device) if is_changed else self._twin
        found, tensors = named_tensors(twin), {}
        tied: dict[int, torch.Tensor] = {}
        for name, (identity, shape) in self._own.items():
            if (tensor := found.get(stored_name(name))) is None:
                if name in self._kept:
                    continue
                raise SplitError(f"the checkpoint {self._source!r} has no {name!r}")
            if tensor.shape != shape:
                raise SplitError(f"{name!r} has shape {tuple(shape)}, but {tuple(tensor.shape)} in the checkpoint")
            is_callers_tie = isinstance(tensor, nn.Parameter) and self._in_twin[name] not in self._untieable
            tensors[name] = tied.setdefault(identity, tensor) if is_callers_tie else tensor
        if not wanted:
            copy_results(base_of(twin), self._base)
        return tensors

    def dtype_of(self, own: torch.Tensor, loaded: torch.Tensor) -> torch.dtype:
        """`from_pretrained` keeps some modules in float32. An adapter, or what the caller has cast, stays as it is."""
        is_adapter = own.requires_grad and bool(adapters_of(self._model))
        return own.dtype if is_adapter or (isinstance(own, nn.Parameter) and own.dtype != self._dtype) else loaded.dtype

    def is_trained(self, own: torch.Tensor, loaded: torch.Tensor) -> bool:
        return loaded.requires_grad if self._thaws else own.requires_grad

    def finish(self) -> None:
        for config in adapters_of(self._model).values():
            config.base_model_name_or_path = self._source
        if getattr(self._twin, "use_kernels", False):
            with _turn:
                self._base.set_use_kernels(True)

    def _open_adapter(self, source: str) -> str:
        """Returns the checkpoint that it was trained on."""
        import peft

        config: Any = peft.PeftConfig.from_pretrained(source)
        if not config.base_model_name_or_path:
            raise SplitError(f"the adapter {source!r} does not name its base model in {ADAPTER_CONFIG}")
        self._trained_adapter = peft.load_peft_weights(source, device="cpu")
        if not adapters_of(self._model):
            self._base.add_adapter(copy.deepcopy(config))
            self._base.requires_grad_(False)
        return str(config.base_model_name_or_path)

    def _load_twin(self) -> tuple[Any, set[str]]:
        config = copy.deepcopy(self._base.config)
        vars(config)["transformers_weights"] = getattr(self._stored, "transformers_weights", None)
        pairs = [(config, self._stored), (config.get_text_config(), self._stored.get_text_config())]
        own, stored = (getattr(each, "vocab_size", None) for each in pairs[1])
        if own != stored:
            self._tokens = own
            for key in ("vocab_size", "decoder_vocab_size", "pad_token_id"):
                for ours, theirs in pairs:
                    vars(ours).update({key: vars(theirs)[key]} if key in vars(theirs) else {})
        try:
            return from_pretrained_deferred(
                type(self._base), self._source, self._check_missing, config=config, dtype=self._dtype
            )
        except OSError as error:
            if type(error) is OSError and os.path.isdir(self._source):
                raise FileNotFoundError(str(error)) from error
            raise

    def _check_missing(self, twin: Any, misfits: dict[str, Any]) -> None:
        self._twin = twin
        needed = {self._find_in_twin(name) for name in named_tensors(self._model)}
        tensors, tied = twin.state_dict(), twin.all_tied_weights_keys
        loaded = {name for name, each in tensors.items() if not getattr(each, "is_meta", False)}
        loaded |= {tied[name] for name in loaded if name in tied}
        # A head is a member of the model, beside its base, of which the checkpoint has nothing.
        others = {name.partition(".")[0] for name in loaded if name not in tied} | {twin.base_model_prefix}
        has_head = twin.base_model is not twin or "For" in type(twin).__name__
        is_other_class = loaded and type(twin).__name__ not in (self._stored.architectures or ())
        for name, tensor in tensors.items():
            is_head = "pooler" in name.split(".") or (has_head and name.partition(".")[0] not in others)
            if name in loaded or name not in needed or (is_head and is_other_class):
                continue
            if name in misfits:
                raise SplitError(f"{name!r} has shape {tuple(tensor.shape)}, but {misfits[name]} in the checkpoint")
            if tied.get(name) not in loaded and not is_never_stored(twin, name):
                raise SplitError(f"the checkpoint {self._source!r} has no {name!r}")

    def _find_in_twin(self, name: str) -> str:
        """Its name without the wrappers of peft and of the compiler. An adapter gets a name in the module it adapts."""
        *path, key = name.removeprefix(self._prefix).split(".")
        module, found = self._twin, []
        for part in path:
            if child_slots(module).get(part) is not None:
                module = child_slots(module)[part]
                found.append(part)
        return ".".join([*found, key])

    def _changed_twin(self, wanted: Collection[str], device: torch.device) -> Any:
        twin = copy.deepcopy(self._twin, {id(each): each for each in named_tensors(self._twin).values()})
        paths = (self._in_twin[name].rpartition(".")[0] for name in wanted if name.startswith(self._prefix))
        modules = {twin.get_submodule(path) for path in paths}
        if not all(name.startswith(self._prefix) for name in wanted):  # a learned prompt may start from words
            modules.add(twin.get_input_embeddings())
        names = {name for name in named_tensors(twin) if twin.get_submodule(name.rpartition(".")[0]) in modules}
        if self._tokens is not None:
            self._resize(twin, names)
        tensors = named_tensors(twin)
        kept = {tensors[name] for name in names}
        _replace(
            twin,
            set(tensors.values()),
            lambda each: values_of(each).to(device) if each in kept else without_values(each),
        )
        torch.set_rng_state(self._random_state)
        return self._adapt(twin)

    def _resize(self, twin: Any, wanted: set[str]) -> None:
        """Stages that hold copies of the embedding must draw the same rows, however their processes were seeded."""
        tensors = named_tensors(twin)
        layers = filter(None, (twin.get_input_embeddings(), twin.get_output_embeddings()))
        resized = {each for layer in layers for each in layer.parameters()} | set(twin.buffers(recurse=False))
        is_wanted = any(tensors[name] in resized for name in wanted)
        _replace(twin, resized, values_of if is_wanted else without_values)
        torch.default_generator.manual_seed(self._seed or 0)
        twin.resize_token_embeddings(self._tokens, mean_resizing=False)  # the only kind that a meta model allows

    def _adapt(self, twin: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # the caller has seen them, or they are about meta tensors
            for name, config in copy.deepcopy(adapters_of(self._model)).items():
                import peft

                if not is_wrapped(self._model):
                    peft.inject_adapter_in_model(config, twin, name)
                elif is_wrapped(twin):
                    twin.add_adapter(name, config)
                else:
                    twin = peft.get_peft_model(twin, config, name)
            if self._trained_adapter is not None:
                self._load_adapter(twin, self._trained_adapter)
        return twin

    def _load_adapter(self, twin: Any, stored: dict[str, torch.Tensor]) -> None:
        import peft

        name = next(iter(adapters_of(twin)))
        if not is_wrapped(twin):
            stored = {key.removeprefix("base_model.model."): each for key, each in stored.items()}
        expected = peft.get_peft_model_state_dict(twin, adapter_name=name, save_embedding_layers=False)
        for key in sorted(expected.keys() - stored.keys()):
            raise SplitError(f"the checkpoint's adapter has no {key!r}. Give the model the adapter's own config")
        peft.set_peft_model_state_dict(twin, dict(stored), name)


@contextlib.contextmanager
def _random_numbers(seed: int | None) -> Iterator[None]:
    """The caller's generator is left as it was, so stages on threads all draw the same."""
    with torch.random.fork_rng(devices=[]):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


def _main_dtype(model: nn.Module) -> torch.dtype:
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for each in model.parameters():
        sizes[each.dtype] += each.numel() * each.is_floating_point()
    return sizes.most_common(1)[0][0]


def _replace(model: nn.Module, tensors: set[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Ties are kept. The largest come first, while there is most room to convert them."""
    new = {}
    for old in sorted(tensors, key=lambda each: -each.nbytes):
        new[old] = nn.Parameter(change(old), old.requires_grad) if isinstance(old, nn.Parameter) else change(old)
    for name, old in named_tensors(model).items():
        if old in new:
            put(model, name, new[old])
