"""The models that the rows move or train."""

from typing import Any

import torch
from torch import nn


def distilgpt2(tiny: bool) -> Any:
    """The architecture with seeded random weights, which cost the same to move and need no download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model: nn.Module = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=48) if tiny else GPT2Config(n_layer=6))
    return model.eval()  # no dropout, so that gradients can be compared


def mlp(width: int, layers: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(width, width), nn.Tanh())))


class Gpt2Half(nn.Module):
    def __init__(self, model: Any, first: bool) -> None:
        super().__init__()
        body, middle = model.transformer, len(model.transformer.h) // 2
        self.embeddings = nn.ModuleList([body.wte, body.wpe] if first else [])
        self.blocks = body.h[:middle] if first else body.h[middle:]
        self.head = nn.Identity() if first else nn.Sequential(body.ln_f, model.lm_head)

    def forward(self, x: torch.Tensor) -> Any:
        if self.embeddings:
            x = self.embeddings[0](x) + self.embeddings[1](torch.arange(x.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Scale(nn.Module):
    """One multiplication for each element."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight
