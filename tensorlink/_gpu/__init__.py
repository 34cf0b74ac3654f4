"""Moving CUDA tensors over any link. Only `cuda`, `guards` and `nccl` touch the hardware."""
