"""A small language model to try `anyshard plan` and `anyshard verify` on.

anyshard plan examples/verify_me.py:build --world-size 8
anyshard verify examples/verify_me.py:build --loss examples/verify_me.py:loss
"""

import torch
from torch import nn

VOCABULARY, WIDTH = 256, 64
TEXT = torch.tensor(list(b"A sharded model behaves like the plain model, on every backend. " * 4))


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        x = self.embed(tokens)
        future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            x = layer(x, src_mask=future)
        return self.head(x)


def build():
    return TinyLM()


def loss(model, step, rank):
    """The same step and rank must always give the same batch."""
    starts = torch.randint(len(TEXT) - 17, (4, 1), generator=torch.Generator().manual_seed(1000 * step + rank))
    batch = TEXT[starts + torch.arange(17)].to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
