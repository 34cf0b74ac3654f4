"""Every row, by section. A row is a function that both processes call."""

from collections.abc import Callable

from . import (
    backend,
    bulk,
    compression,
    encryption,
    forms,
    growth,
    long_runs,
    one_to_many,
    pingpong,
    remote,
    resources,
    schedules,
    server,
    splitting,
    training,
    weights,
)
from .pair import Pair
from .report import Report

Row = Callable[[Pair, Report], None]

SECTIONS: dict[str, dict[str, Row]] = {
    "pingpong": {"pingpong": pingpong.table},
    "work": {
        "forms": forms.round_trips,
        "backward": training.backward,
        "remote-call": remote.call,
        "remote-backward": remote.backward,
        "many-tensors": bulk.many_tensors,
        "state-dict": bulk.state_dict,
        "stream": bulk.stream,
        "pipeline-gpt2": training.pipeline_gpt2,
        "pipeline-activations": training.pipeline_activations,
        "pipeline-tiny": training.pipeline_tiny,
        "schedules": schedules.sleeping_stages,
        "fresh-keys": pingpong.fresh_keys,
        "one-core": pingpong.one_core,
        "encryption": encryption.sealed_links,
    },
    "backend": {"all-reduce": backend.all_reduce, "ddp": backend.ddp, "four-ranks": backend.four_ranks},
    "split": {
        "split-step": splitting.step,
        "split-token": splitting.token,
        "split-serving": splitting.serving,
        "split-layers": splitting.layers,
        "split-memory": splitting.memory,
    },
    "long-runs": {
        "checkpoints": long_runs.checkpoints,
        "replicas": long_runs.replicas,
        "replacement": long_runs.replacement,
    },
    "one-to-many": {
        "publish": one_to_many.publish,
        "publish-over-tcp": one_to_many.publish_over_tcp,
        "shared-key": one_to_many.shared_key,
    },
    "weights": {"resharding": weights.resharding, "deltas": weights.deltas},
    "compress": {"compress-step": compression.slow_link, "compress-loss": compression.fine_tuning},
    "growth": {
        "keys": growth.keys,
        "tensors": growth.tensors,
        "senders": growth.senders,
        "server": server.light_clients,
    },
    "memory": {"large-value": resources.large_value, "idle": resources.idle},
}

NEED_MPI = {"pingpong", "all-reduce", "forms", "backward"}
NEED_TRANSFORMERS = {"state-dict", "publish", "pipeline-gpt2", "compress-loss", *SECTIONS["split"]}
