"""The host's work in a step of an unedited loop, as a count that no machine's speed changes."""

import pytest
import torch

from benchmarks.calls import PLAIN, STOCK, Counter, calls_in_a_step
from parity import TORCH
from ranks import on_gpu, on_ranks


@pytest.mark.skipif(TORCH != (2, 13) or on_gpu(), reason="the shares are for CPU ranks on the pinned torch")
@on_ranks(2)
def test_a_step_makes_far_fewer_calls_than_on_fsdp2():
    """Each bound has 0.01 of room for the side channel, whose thread works more on a busy machine."""
    counter, ours = Counter(), {"anyshard-unedited": 0.16, "anyshard-as-ddp": 0.16, "anyshard-drop-in": 0.17}
    calls = {name: sum(calls_in_a_step(counter, name, torch.device("cpu")).values()) for name in (PLAIN, STOCK, *ours)}
    for name, share in ours.items():
        assert calls[name] - calls[PLAIN] < share * (calls[STOCK] - calls[PLAIN]), calls
