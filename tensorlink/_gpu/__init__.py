"""Moving CUDA tensors over any link. Only `cuda` and `nccl` touch the hardware; the rest runs without any."""
