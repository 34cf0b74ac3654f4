"""Moving CUDA tensors. Only `cuda` and `nccl` touch the hardware; all above them runs without any."""
