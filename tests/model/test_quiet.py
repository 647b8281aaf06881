"""A correct run prints no warning that our own calls cause."""

import gc
import logging
import warnings

import pytest
import torch
import torch.utils.checkpoint

from parity import TORCH, pair, token_loss
from ranks import rank, run_on_ranks


def whole_run(path, **options):
    if TORCH >= (2, 0):  # this warning comes once in a process, and the parent may have had it
        vars(torch.storage._warn_typed_storage_removal).pop("has_warned", None)
    logging.root.handlers.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = pair(activation_checkpointing="full", **options)
        optimizer = model.optimizer(torch.optim.AdamW)
        for step in range(2):
            token_loss(model, step, rank()).backward()
            model.clip_grad_norm_(1)
            optimizer.step()
            optimizer.zero_grad()
        model.save(path, optimizer)
        model.load(path, optimizer)
        model.load_state_dict(model.state_dict())
        del model, optimizer
        gc.collect()
    assert not logging.root.handlers, "a logger with a handler of its own would print each line twice"
    # torch 2.4's recomputation warns of its own code, on a plain model too.
    return [str(each.message) for each in caught if each.filename != torch.utils.checkpoint.__file__]


@pytest.mark.core
@pytest.mark.unforked
@pytest.mark.parametrize("parameters", ["local", "global"])
def test_a_correct_run_has_no_warning(sharding_backend, parameters, tmp_path, capfd, request):
    if sharding_backend == "fairscale" and torch.__version__.startswith("2.0.0"):
        request.applymarker(pytest.mark.xfail(reason="torch 2.0.0 warns at each of fairscale's uses of TypedStorage"))
    assert run_on_ranks(2, whole_run, tmp_path / "run", backend=sharding_backend, parameters=parameters) == [[], []]
    assert "Warning" not in capfd.readouterr().err
