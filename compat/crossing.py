"""One side of a resume across torch releases: `python -m compat.crossing save|resume BACKEND RANKS DEVICE FOLDER`.

`save` trains, saves, and trains on. `resume` loads the save, and must arrive at the same weights.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from anyshard import ShardedModel
from parity import VOCABULARY, Net, seeded
from ranks import device, rank, run_on_ranks, world

SAVED_AT, STEPS, ROWS = 3, 6, 6
TOLERANCE = 1e-5


def _build(backend: str, seed: int) -> tuple[ShardedModel, torch.optim.Optimizer]:
    model = ShardedModel(seeded(Net, seed), backend=backend)
    groups = [
        {"params": [piece for piece in model.parameters() if piece.ndim > 1]},
        {"params": [piece for piece in model.parameters() if piece.ndim == 1], "weight_decay": 0.0},
    ]
    # With a small eps, Adam would hide a wrong gradient scale.
    return model, model.optimizer(torch.optim.AdamW, groups, lr=0.05, weight_decay=0.1, eps=0.01)


def _train(model: ShardedModel, optimizer: torch.optim.Optimizer, steps: range) -> dict[str, torch.Tensor]:
    for step in steps:
        # Not random, since releases need not draw the same numbers.
        batch = ((torch.arange(ROWS * 3) + step) ** 2 % VOCABULARY).view(ROWS, 3).chunk(world())[rank()].to(device())
        torch.nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(1, 1).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _save(backend: str, folder: Path) -> dict[str, Any]:
    model, optimizer = _build(backend, seed=0)
    _train(model, optimizer, range(SAVED_AT))
    model.save(folder / "checkpoint", optimizer=optimizer, extra={"step": SAVED_AT})
    weights = _train(model, optimizer, range(SAVED_AT, STEPS))
    if rank() == 0:
        save_file(weights, str(folder / "uninterrupted.safetensors"))
    return {}


def _resume(backend: str, folder: Path) -> dict[str, Any]:
    expected = load_file(str(folder / "uninterrupted.safetensors"))

    def difference(with_optimizer: bool) -> float:
        model, optimizer = _build(backend, seed=1)
        extra = model.load(folder / "checkpoint", optimizer=optimizer if with_optimizer else None)
        weights = _train(model, optimizer, range(extra["step"], STEPS))
        return float(torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).abs().max())

    found = {"difference": difference(True), "difference_without_optimizer": difference(False)}
    assert found["difference"] < TOLERANCE < found["difference_without_optimizer"] / 100, found
    return found


def _report(action: str, backend: str, folder: Path) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device().type == "cuda" else "CPU"
    return {
        "torch": str(torch.__version__),
        "device": name,
        **{"save": _save, "resume": _resume}[action](backend, folder),
    }


if __name__ == "__main__":
    action, backend, ranks, os.environ["ANYSHARD_TEST_DEVICE"], path = sys.argv[1:]
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()  # its slow imports, once for all ranks
    Path(path).mkdir(exist_ok=True)
    report = run_on_ranks(int(ranks), _report, action, backend, Path(path))[0]
    Path(path, f"{action}.json").write_text(json.dumps(report))
