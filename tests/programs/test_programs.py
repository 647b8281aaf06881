"""Drawn programs, and the smallest ones for the faults of that kind."""

import pytest

from programs import drawing, search
from programs.drawing import Program
from programs.models import KEEPING

pytestmark = pytest.mark.unforked


def assert_all_same(programs):
    for program, (kind, reason) in zip(programs, search.outcomes_of(programs)):
        assert kind == search.SAME, f"{program}\n{reason}"


@pytest.mark.parametrize("run", [0, 2])
def test_drawn_programs_give_ddps_result_or_a_documented_refusal(run):
    programs = [drawing.draw(run * drawing.RUN + index) for index in range(drawing.RUN)]
    for program, (kind, reason) in zip(programs, search.outcomes_of(programs)):
        assert kind != search.FAILED, f"{program}\n{reason}"


@pytest.mark.core
def test_whatever_leaves_a_forward_stays_true(sharding_backend):
    def leaking(leak, *habits):
        return Program(backend=sharding_backend, layers=(("plain", leak), ("norm", leak)), habits=habits)

    programs = [leaking("loss", "a gradient penalty"), leaking("only a loss"), leaking("returns a weight")]
    programs += [leaking(leak, "editing what was kept") for leak in KEEPING]
    programs += [Program(backend=sharding_backend, layers=(("positions", None),), habits=("a logger on rank 0",))]
    assert_all_same(programs)


@pytest.mark.core
def test_memory_that_other_code_holds_stays_true(backend):
    habits = ["an early state dict", "early views", "a picture of a weight"]
    programs = [Program(backend=backend, habits=(habit, "seeds by rank")) for habit in habits]
    assert_all_same([*programs, Program(backend=backend, optimizer="ZeRO with buckets")])


def test_a_kept_view_stays_with_the_data_that_it_was_taken_of():
    layers = tuple(("plain", leak) for leak in KEEPING if leak != "a slice for NumPy")
    habits = ("editing what was kept", "swapping data")
    programs = [Program(backend=backend, layers=layers, habits=habits) for backend in ("auto", "ddp")]
    programs.append(Program(layers=layers, habits=("a new parametrization",)))
    programs.append(Program(backend="ddp", layers=layers, optimizer="ZeRO with buckets", habits=habits[:1]))
    assert_all_same(programs)


def test_the_users_code_runs_as_under_ddp(sharding_backend):
    habits = ["cached replay", "a checkpointed model", "a reentrant checkpoint", "a penalty with this rank's scalar"]
    programs = [Program(backend=sharding_backend, habits=(habit,)) for habit in habits]
    for habit in "pruning", "removing the pruning", "a new parametrization":
        programs.append(Program(backend=sharding_backend, optimizer="hand-written", habits=(habit, "resuming")))
    assert_all_same([*programs, Program(backend=sharding_backend, layers=(("lstm with weight dropout", None),))])


def test_faults_that_drawn_programs_have_found():
    # Both biases of an LSTM have one gradient, and under ZeRO two ranks each make a momentum of one of them.
    layers = (("positions", None), ("lstm", None), ("plain", None), ("lstm", None))
    programs = [Program(container="attributes", layers=layers, optimizer="ZeRO")]
    programs.append(Program(layers=(("plain", "detach, once"),), optimizer="ZeRO with buckets"))
    programs.append(Program(layers=(("buffer", None),), habits=("cached replay",)))
    programs.append(Program(backend="ddp", optimizer="ZeRO with buckets", habits=("early views",)))
    programs.append(Program(way_in="inside DDP", habits=("a checkpointed model", "a gradient penalty")))
    assert_all_same(programs)


def test_a_failure_shrinks_to_a_small_script():
    """`broadcast_buffers=False` is meant to differ from the oracle, which broadcasts."""
    layers = (("norm", None), ("buffer", "loss"))
    failing = Program(options={"broadcast_buffers": False}, layers=layers, habits=("clipping",))
    small = search.shrink(failing)
    assert small == Program(options={"broadcast_buffers": False}, layers=(("buffer", None),))
    with pytest.raises(AssertionError, match="not close"):
        exec(search.script_for(small), {})


def test_early_aliases_of_a_whole_weight_stay_together():
    assert_all_same([Program(backend="ddp", habits=("an early view in the graph", "early views"))])


def test_a_shared_copy_keeps_the_old_values_of_a_weight_that_is_set():
    assert_all_same([Program(habits=("a new parametrization", "an early state dict", "saving on rank 0"))])


def test_ranks_with_different_numbers_of_micro_batches():
    uneven, layers = "uneven micro-batches", (("plain", "data"), ("plain", None))
    budgeted = Program(options={"memory_budget": "1GiB"}, layers=layers, habits=(uneven,))
    assert_all_same([budgeted, Program(habits=("a gradient penalty", uneven))])


def test_a_weight_that_differs_for_a_moment_has_one_shared_copy():
    habits = ("a picture of a weight", "an early view in the graph")
    assert_all_same([Program(layers=(("positions", "a slice"),), optimizer="ZeRO", habits=habits)])


def test_weights_that_differ_in_a_dropped_model_do_not_stop_the_next():
    assert_all_same([Program(habits=("a hook that edits weights", "evaluation on rank 0")), Program()])
