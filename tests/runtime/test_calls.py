"""The host's work in a step of an unedited loop, as a count that no machine's speed changes."""

import pytest
import torch

from benchmarks.calls import PLAIN, STOCK, Counter, calls_in_a_step
from parity import TORCH
from ranks import on_gpu, on_ranks


@pytest.mark.skipif(TORCH < (2, 8) or on_gpu(), reason="it needs stock FSDP2 on CPU ranks")
@on_ranks(2)
def test_a_step_makes_far_fewer_calls_than_on_fsdp2():
    counter, ours = Counter(), ("anyshard-unedited", "anyshard-drop-in")
    calls = {name: sum(calls_in_a_step(counter, name, torch.device("cpu")).values()) for name in (PLAIN, STOCK, *ours)}
    for name in ours:
        assert calls[name] - calls[PLAIN] < 0.45 * (calls[STOCK] - calls[PLAIN]), calls
