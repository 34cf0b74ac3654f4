"""Draws the ping-pong table."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .pair import Timing
from .report import amount

_STYLES = {
    "shm": ("tensorlink, shared memory", "#0072b2", "o-"),
    "zmq": ("tensorlink, ZeroMQ over TCP", "#56b4e9", "o-"),
    "pyzmq": ("bare ZeroMQ", "#cc79a7", "v:"),
    "gloo": ("gloo", "#d55e00", "s--"),
    "mpi4py": ("mpi4py", "#009e73", "^--"),
    "memcpy": ("one memcpy", "#777777", ".:"),
}


def draw(times: dict[int, dict[str, Timing]], names: list[str], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    latency, rate = figure.subplots(1, 2)
    sizes = sorted(times)
    for name in names:
        label, colour, line = _STYLES[name]
        latency.plot(sizes, [times[size][name].seconds * 1e6 for size in sizes], line, color=colour, label=label)
        rate.plot(sizes, [size / times[size][name].seconds / 1e9 for size in sizes], line, color=colour)
    for axes, title in [(latency, "One-way time, \N{MICRO SIGN}s (lower is better)"), (rate, "Throughput, GB/s")]:
        axes.set(title=title, xscale="log", yscale="log")
        axes.set_xticks(sizes, [amount(size) for size in sizes])
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)
