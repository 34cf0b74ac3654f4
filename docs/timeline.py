"""Run one step of each schedule on four processes, and draw when each stage worked on which micro-batch."""

import argparse
import functools
import time
from pathlib import Path

import torch
from torch import nn

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

STAGES, MICRO_BATCHES = 4, 8
SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B"}
SECONDS = {"forward": 0.02, "backward": 0.04}
COLOURS = {"forward": "#9ecae1", "backward": "#fdae6b"}


class Timed(nn.Linear):
    """Sleeps through its passes, as a host waits for a GPU, so that stages need not have a core each."""

    def __init__(self):
        super().__init__(256, 256)
        self.passes = []

    def work(self, kind, number):
        start = time.monotonic()  # one clock for all the processes of a host
        time.sleep(SECONDS[kind])
        self.passes.append((kind, number, start, time.monotonic()))

    def forward(self, x, number):
        self.work("forward", number)
        output = super().forward(x)
        output.register_hook(lambda _: self.work("backward", number))
        return output, number


def record(index, client):
    torch.set_num_threads(1)
    inputs = [(torch.randn(32, 256), number) for number in range(1, MICRO_BATCHES + 1)]
    passes = {}
    for schedule in SCHEDULES:
        stage = Stage(Timed(), client, index, STAGES, loss_fn=lambda out, _: out[0].mean(), schedule=schedule)
        for _ in range(2):  # the first step opens the links
            stage.module.passes = passes[schedule] = []
            stage.step(inputs, [None] * MICRO_BATCHES) if index == 0 else stage.step()
    return passes


def draw(stages, path):
    from matplotlib.figure import Figure  # here, so that the stages' processes do not import it
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (schedule, title) in zip(figure.subplots(len(SCHEDULES), sharex=True), SCHEDULES.items(), strict=True):
        origin = stages[0][schedule][0][2]
        for row, passes in enumerate(stages):
            for kind, number, start, end in passes[schedule]:
                left, width = 1000 * (start - origin), 1000 * (end - start)
                axes.barh(row, width, left=left, color=COLOURS[kind], edgecolor="white")
                axes.text(left + width / 2, row, number, ha="center", va="center", fontsize=8)
        axes.set_title(title, loc="left")
        axes.set_yticks(range(STAGES), [f"stage {index}" for index in range(STAGES)])
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("milliseconds")
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=Path(__file__).with_suffix(".png"))
    image = parser.parse_args().image
    stages = run_peers(*(functools.partial(record, index) for index in range(STAGES)), processes=True)
    draw(stages, image)
    for schedule in SCHEDULES:
        first = stages[0][schedule]
        order = " ".join(f"{kind[0].upper()}{number}" for kind, number, _, _ in first)
        print(f"{schedule}: {1000 * (first[-1][3] - first[0][2]):.0f} ms; stage 0 ran {order}")


if __name__ == "__main__":
    main()
