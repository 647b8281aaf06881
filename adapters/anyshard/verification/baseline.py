"""The unsharded model alone. What goes wrong here is in the user's code, and no backend's fault."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from anyshard.config import dtype_name
from anyshard.errors import ShardingError, some_of
from anyshard.verification.measures import squared_error
from anyshard.verification.setup import Setup
from anyshard.verification.twin import Twin


@dataclasses.dataclass
class Baseline:
    losses: list[float]
    dtype: str
    tolerance: float
    notes: list[str]
    needs_eval_mode: bool


def train_baseline(setup: Setup, device: torch.device) -> Iterator[str | Baseline]:
    """Yields what it is about to do, and at last the result."""
    yield "building the model"
    first = Twin(setup, device)
    yield "building it again"
    twin = Twin(setup, device)
    _require_equal_copies(first, twin)
    yield "step 0"
    with _watching_randomness(first.module, device) as drawing:
        first_loss = first.backward(0)
    notes = _notes(first.module, list(drawing), bool(setup.config.compile))
    needs_eval_mode = bool(drawing and setup.config.compile)
    del first
    yield "step 0 again"
    loss = twin.backward(0)
    if math.isfinite(loss) and not abs(loss - first_loss) <= twin.tolerance.allowed(abs(loss)):
        raise ShardingError(
            f"Step 0 gave the loss {first_loss:.6g}, and {loss:.6g} when it was repeated, so nothing can be compared. "
            "Choose the batch by step and rank, with no iterator or generator that lasts between calls."
        )
    if needs_eval_mode:
        twin = Twin(dataclasses.replace(setup, in_eval_mode=True), device)
        loss = twin.backward(0)
    losses = []
    for step in range(setup.steps + 1):  # the last one is for the resume
        if step:
            yield f"step {step}"
            loss = twin.backward(step)
        _require_numbers(twin, loss)
        losses.append(twin.total([loss])[0] / twin.team.size)
        twin.update()
    yield Baseline(losses, dtype_name(twin.tolerance.dtype), twin.tolerance.relative, notes, needs_eval_mode)


def _require_equal_copies(first: Twin, second: Twin) -> None:
    earlier = set(first.parameters.values())
    if shared := [name for name, parameter in second.parameters.items() if parameter in earlier]:
        raise ShardingError(
            f"Two calls of the factory gave the very same {some_of(shared, 2)}. Make it build or deep-copy the model."
        )
    for (name, ours), theirs in zip(first.parameters.items(), second.parameters.values()):
        if ours.shape != theirs.shape or squared_error(ours, theirs):
            raise ShardingError(
                f"Two calls of the factory gave different values for {name!r}. Seed any generator of its own."
            )


def _require_numbers(twin: Twin, loss: float) -> None:
    gradients = {name: parameter.grad for name, parameter in twin.parameters.items() if parameter.grad is not None}
    if not gradients:
        raise ShardingError("The loss gave no parameter a gradient. Compute it with the model that it is called with.")
    broken = next((name for name, gradient in gradients.items() if not gradient.isfinite().all()), None)
    if broken or not math.isfinite(loss):
        what = f"The gradient of {broken!r}" if math.isfinite(loss) else "The loss"
        raise ShardingError(f"{what} is not finite, so nothing can be compared. Check the batch, rate and dtype.")


@contextlib.contextmanager
def _watching_randomness(root: nn.Module, device: torch.device) -> Iterator[dict[str, None]]:
    """Collects the innermost modules that draw random numbers. By effect, since dropout is often a function call."""
    names = {module: name for name, module in root.named_modules() if not isinstance(module, torch.jit.ScriptModule)}
    drawing: dict[str, None] = {}
    states: dict[nn.Module, tuple[torch.Tensor, int]] = {}

    def state() -> torch.Tensor:
        return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()

    def before(module: nn.Module, _: object) -> None:
        states.setdefault(module, (state(), len(drawing)))

    def after(module: nn.Module, *_: object) -> None:
        if module in states:
            earlier, known = states.pop(module)
            if known == len(drawing) and not torch.equal(earlier, state()):
                drawing[names[module] or type(module).__name__] = None

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        yield drawing


def _notes(root: nn.Module, drawing: list[str], compiles: bool) -> list[str]:
    notes = []
    if drawing:
        remedy = (
            "Compiled code draws other numbers, so both models run in eval mode."
            if compiles
            else "Both models draw the same numbers, so it stays on."
        )
        notes.append(f"Dropout or other randomness in {some_of(drawing, 2)}. {remedy}")
    norms = [
        name
        for name, module in root.named_modules()
        if isinstance(module, _NormBase) and module.training and not isinstance(module, nn.SyncBatchNorm)
        if module.track_running_stats or isinstance(module, nn.modules.batchnorm._BatchNorm)
    ]
    if norms and not (drawing and compiles):
        notes.append(
            f"Batch statistics in {some_of(norms, 2)}. They are per rank in both models, so results depend on the "
            "number of ranks, and a resume goes on from rank 0's."
        )
    return notes
