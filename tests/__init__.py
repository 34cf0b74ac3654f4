"""Keeps torch from starting helper processes that would outlive a test. It may read these as it is imported."""

import os

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"  # and not addr2line, which torch 2.8 runs for a warning about shapes
