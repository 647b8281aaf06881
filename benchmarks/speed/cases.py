"""The models and their batches. Every contender gets the same weights and the same data."""

from __future__ import annotations

import dataclasses

import torch
from torch import nn

TOKENS_PER_SAMPLE = 64


@dataclasses.dataclass(frozen=True)
class Encoder:
    width: int
    layers: int
    tokens: int

    @property
    def is_small(self) -> bool:
        """Whether a copy for every contender fits in memory at once."""
        return self.width < 128

    def __str__(self) -> str:
        return f"width {self.width}, {self.layers} layers, {self.tokens} tokens"

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        torch.manual_seed(0)
        layers = (
            nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(self.layers)
        )
        return nn.Sequential(*layers), nn.TransformerEncoderLayer

    def batch(self, generator: torch.Generator) -> torch.Tensor:
        return torch.randn(self.tokens // TOKENS_PER_SAMPLE, TOKENS_PER_SAMPLE, self.width, generator=generator)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return (model(batch) - batch.roll(1, -1)).square().mean()


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str
    tokens: int
    is_small = False

    def __str__(self) -> str:
        return f"{self.name.rpartition('/')[2]}, {self.tokens} tokens"

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        settings = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
        model = transformers.GPT2LMHeadModel.from_pretrained(self.name, **settings)
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # or it stays mapped from its file, and counts as no memory
        return model.train(), type(model.transformer.h[0])

    def batch(self, generator: torch.Generator) -> torch.Tensor:
        return torch.randint(50_000, (self.tokens // TOKENS_PER_SAMPLE, TOKENS_PER_SAMPLE), generator=generator)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return model(batch, labels=batch).loss


CASES = {
    "narrow": Encoder(64, 24, 64),
    "wide": Encoder(384, 12, 64),
    "long": Encoder(384, 12, 512),
    "distilgpt2": Pretrained("distilbert/distilgpt2", 128),
}
#: One step of it brings in a contender's imports.
WARM_UP = Encoder(8, 2, 64)
