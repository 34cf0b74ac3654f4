"""Python imports this as it starts, so every process of a simulated program has the simulated kernels."""

import simulated_kernels

simulated_kernels.install()
