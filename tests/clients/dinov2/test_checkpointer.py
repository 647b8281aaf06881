"""DINOv2's checkpointer on real fvcore."""

import shutil

import numpy
import pytest
import torch
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from anyshard import ShardingError
from anyshard.dropin.dinov2 import FSDPCheckpointer
from anyshard.formats import writer
from dropin.student_teacher import update_teacher, wrapped_pair
from dropin.support import LEGACY, about, assert_resumes, assert_state_of, legacy, legacy_loss, saved_optimizer
from parity import SHARDING_BACKENDS, assert_same_weights
from ranks import on_ranks, rank, run_on_ranks

OLD_RUN = "dinov2_torch21_w3"


def start(fixture, folder, backend=SHARDING_BACKENDS[-1]):
    model = wrapped_pair(backend=backend)
    optimizer = saved_optimizer(fixture, model)
    return model, optimizer, FSDPCheckpointer(model, str(folder), optimizer=optimizer, save_to_disk=True)


@pytest.mark.parametrize("fixture", sorted(path.name for path in LEGACY.glob("dinov2_*")))
@on_ranks(2)
def test_an_old_run_resumes_with_the_recorded_losses(fixture):
    model, optimizer, checkpointer = start(fixture, LEGACY / fixture / "checkpoint")
    assert checkpointer.resume_or_load("", resume=True) == {"iteration": 3}
    assert_state_of(fixture, model.state_dict())
    # The recorded losses of that run are those of a twin that computed in fp32 throughout.
    assert_resumes(fixture, model, optimizer, lambda: update_teacher(model), 5e-3 if "bf16" in fixture else 2e-6)


def test_an_old_run_goes_on_in_its_folder_at_any_rank_count(backend, tmp_path):
    folder = shutil.copytree(LEGACY / OLD_RUN / "checkpoint", tmp_path / "run é 1")
    (folder / "last_checkpoint.rank_0").write_bytes(b"\xef\xbb\xbfmodel_0000003.rank_0.pth\r\n")

    def one_step():
        model, optimizer, checkpointer = start(OLD_RUN, folder, backend)
        step = checkpointer.resume_or_load("").get("iteration")
        for group in optimizer.param_groups:
            group["lr"] = numpy.float64(group["lr"])  # DINOv2's schedules are numpy arrays
        loss = legacy_loss(model, step)
        loss.backward()
        optimizer.step()
        update_teacher(model)
        PeriodicCheckpointer(checkpointer, period=1).step(step + 1)
        return loss.item()

    losses = [run_on_ranks(count, one_step)[0] for count in (2, 3)]
    assert losses == pytest.approx(about(OLD_RUN)["twin_losses_steps_0_to_4"][3:], abs=2e-6)
    assert (folder / "last_checkpoint").read_text() == "model_0000005"


@on_ranks(2)
def test_periodic_saves_keep_the_newest_and_carry_other_state(tmp_path):
    _, optimizer, checkpointer = start(OLD_RUN, tmp_path)
    assert not checkpointer.has_checkpoint()
    assert checkpointer.resume_or_load("") == {}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    checkpointer.add_checkpointable("scheduler", scheduler)
    periodic = PeriodicCheckpointer(checkpointer, period=1, max_iter=3, max_to_keep=2)
    for step in range(3):
        scheduler.last_epoch = step
        periodic.step(step)
    assert checkpointer.get_all_checkpoint_files() == [
        str(tmp_path / name) for name in ("model_0000001", "model_0000002", "model_final")
    ]
    assert checkpointer.load(str(tmp_path / "model_0000001")) == {"iteration": 1}
    assert scheduler.last_epoch == 1


@on_ranks(2)
def test_a_save_that_fails_on_one_rank_leaves_the_last_one(tmp_path, monkeypatch):
    _, _, checkpointer = start(OLD_RUN, tmp_path)
    checkpointer.save("first", iteration=1)

    def disk_is_full(*args):
        raise OSError("No space left on device")

    if rank() == 1:
        monkeypatch.setattr(writer.Share, "write", disk_is_full)
    for name in ("second", "first"):
        with pytest.raises(ShardingError, match="No space left"):
            checkpointer.save(name, iteration=2)
    assert checkpointer.resume_or_load("") == {"iteration": 1}


@on_ranks(2)
def test_plain_weights_load_as_in_fvcore(tmp_path):
    plain = legacy.build_pair()
    torch.nn.init.normal_(plain.student.head.weight)
    Checkpointer(plain, str(tmp_path)).save(f"weights{rank()}")
    model, _, checkpointer = start(OLD_RUN, tmp_path / "run")
    checkpointer.resume_or_load(str(tmp_path / f"weights{rank()}.pth"))
    assert_same_weights(model, plain)
