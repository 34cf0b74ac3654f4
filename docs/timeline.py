"""Trace one step of each schedule on four processes, and draw when each stage worked on which micro-batch."""

import argparse
import functools
import json
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

STAGES, MICRO_BATCHES, SECONDS = 4, 8, 0.02
SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "Interleaved", "zero-bubble": "Zero-bubble"}
COLOURS = {  # for the first chunk, and for the second
    "forward": ["#c6dbef", "#6baed6"],
    "backward": ["#fdd0a2", "#fd8d3c"],
    "input gradient": ["#dadaeb"],
    "weight gradient": ["#a1d99b"],
}


class Sleeper(nn.Module):
    """Sleeps through its passes, as a host waits for a GPU, so that stages need not have a core each."""

    def __init__(self, seconds):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(256))
        self.seconds = seconds

    def forward(self, x):
        time.sleep(self.seconds)
        x, weight = x.clone(), self.weight.clone()
        for tensor in (x, weight):
            tensor.grad_fn.register_prehook(lambda _: time.sleep(self.seconds))
        return x * weight


def record(folder, index, client):
    torch.set_num_threads(1)
    data = [] if index else [[torch.ones(256, requires_grad=True)] * MICRO_BATCHES, [None] * MICRO_BATCHES]
    for schedule in SCHEDULES:
        module = [Sleeper(SECONDS / 2), Sleeper(SECONDS / 2)] if schedule == "interleaved" else Sleeper(SECONDS)
        stage = Stage(module, client, index, STAGES, loss_fn=lambda output, _: output.mean(), schedule=schedule)
        stage.step(*data)  # opens the links
        with stage.trace(folder / schedule):
            stage.step(*data)


def read_passes(path):
    """Each as its stage, kind, chunk, micro-batch, start and duration, with times in milliseconds."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == "pass"]
    origin = min(event["ts"] for event in events)
    return [
        (
            each["pid"],
            each["name"].rpartition(" ")[0],
            *each["args"].values(),
            (each["ts"] - origin) / 1e3,
            each["dur"] / 1e3,
        )
        for each in events
    ]


def draw(passes, path):
    from matplotlib.figure import Figure  # here, so that the stages' processes do not import it
    from matplotlib.patches import Patch

    figure = Figure(figsize=(11, 7), layout="constrained")
    for axes, (schedule, title) in zip(figure.subplots(len(SCHEDULES), sharex=True), SCHEDULES.items(), strict=True):
        for row, kind, chunk, number, left, width in passes[schedule]:
            axes.barh(row, width, left=left, color=COLOURS[kind][chunk], edgecolor="white")
            axes.text(left + width / 2, row, number, ha="center", va="center", fontsize=8)
        axes.set_title(title + " (the second chunk is darker)" * (schedule == "interleaved"), loc="left")
        axes.set_yticks(range(STAGES), [f"stage {index}" for index in range(STAGES)])
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds")
    handles = [Patch(color=colours[0], label=kind) for kind, colours in COLOURS.items()]
    figure.legend(handles=handles, loc="upper right", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(__file__).with_suffix(".png"))
    image = parser.parse_args().image
    with tempfile.TemporaryDirectory() as folder:
        run_peers(*(functools.partial(record, Path(folder), index) for index in range(STAGES)), processes=True)
        passes = {schedule: read_passes(Path(folder, schedule)) for schedule in SCHEDULES}
    draw(passes, image)
    for schedule, its_passes in passes.items():
        order = " ".join(f"{kind[0].upper()}{number}" for row, kind, _, number, _, _ in its_passes if row == 0)
        print(f"{schedule}: {max(left + width for *_, left, width in its_passes):.0f} ms; stage 0 ran {order}")


if __name__ == "__main__":
    main()
