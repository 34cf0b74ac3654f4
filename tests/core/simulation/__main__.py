import argparse

from .cluster import simulate

parser = argparse.ArgumentParser(description="Replay one run of the simulation, or search many for a violation.")
parser.add_argument("seed", type=int)
parser.add_argument("--runs", type=int, default=1, help="try this many seeds from SEED on, and print no steps")
arguments = parser.parse_args()

seeds = range(arguments.seed, arguments.seed + arguments.runs)
totals = [simulate(seed, trace=print if arguments.runs == 1 else None) for seed in seeds]
print(dict(sum(totals[1:], totals[0])))
