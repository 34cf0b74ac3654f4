"""`Stage.save`. Each stage writes its own files, and the first then makes them the checkpoint."""

import secrets
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from ... import MismatchError
from .._exchange.plan import check_steps
from .folder import Manifest, commit, file_prefix, remove_earlier_tensors, subfolder_name, tidy, write_index
from .optimizers import encode_optimizer
from .party import Party, state_of, stored_name
from .tensors import TensorWriter
from .values import encode


def save(party: Party, is_load_unfinished: bool) -> None:
    chain, folder, (stage, num_stages, chunks) = party.chain, party.folder, party.position
    steps, tokens = zip(*chain.gather_all("save", (party.randomness.calls["step"], secrets.randbits(48))), strict=True)
    check_steps(steps)
    party.share.catch_up(chain, "save")
    (copy, widest), token = party.copy(), tokens[0]
    if copy:
        token = chain.gather("save", party.groups.of_first(token))[widest]
    manifest = Manifest(
        subfolder_name(steps[0], token), steps[0], num_stages, chunks, chain.replicas.size, party.share.cuts
    )
    subfolder, leads = folder / manifest.subfolder, stage == party.replica == 0 and not copy.strip("0.")
    try:
        with party.together(copy):
            if is_load_unfinished:  # as in a handler of Ctrl-C
                raise MismatchError(
                    f"the load() of {str(folder)!r} was cut short, so this would replace the checkpoint with what the "
                    "stages had before. Load it again, or save to another folder"
                )
            if leads:
                tidy(folder)  # what a crash has left may fill the disk
                subfolder.mkdir(parents=True)
        with party.together(copy):
            if not subfolder.is_dir():
                raise party.not_shared()
            _write(party, subfolder, name := file_prefix(stage, party.replica, copy))
        with party.together(copy):
            if leads:
                commit(folder, manifest)
        remove_earlier_tensors(subfolder, name)
    finally:
        if leads:
            tidy(folder)


def _write(party: Party, subfolder: Path, name: str) -> None:
    writer = TensorWriter(subfolder, name)

    def encoded(value: Any, name: str) -> Any:
        return encode(value, name, writer.add)

    own = {
        "seed": party.randomness.seed,
        "forwards": party.randomness.calls["forward"],
        "scaler": encoded(party.scaler and party.scaler.state_dict(), "scaler"),
    }
    index: dict[str, Any] = {"stage": own, "weights": {}, "optimizers": {}, "objects": {}}
    if party.replica == 0:  # the others have the same
        index["weights"] = {stored_name(key): encoded(each, key) for key, each in party.share.own_state().items()}
    for label, each in party.stateful.items():
        if not isinstance(each, Optimizer):
            index["objects"][label] = {"class": type(each).__name__, "state": encoded(state_of(each), label)}
        elif party.replica == 0:
            index["optimizers"][label] = encode_optimizer(label, each, party.parameter_names(), encoded)
    writer.write()
    write_index(subfolder, name, index)
