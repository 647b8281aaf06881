"""A short run of `python -m tests.soak`."""

import pytest

import soak
from ranks import run_on_ranks

pytestmark = pytest.mark.unforked


def test_training_through_faults_ends_with_the_plain_weights(tmp_path):
    counts, _ = soak.soak(tmp_path, steps=120, seed=0, steps_per_life=20)
    assert counts["none", "the plain weights"] == 1
    assert sum(count for (_, ending), count in counts.items() if ending == "an error") >= 3


@pytest.mark.parametrize("parameters", ["local", "global"])
def test_steps_and_saves_leave_nothing_behind(parameters, tmp_path):
    for objects, _ in run_on_ranks(2, soak.growth, tmp_path, 200, parameters=parameters):
        assert objects < 160  # fewer than one for each of the later steps
