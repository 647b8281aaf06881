"""Runs move between stock mmcv, backends, rank counts and both formats."""

import functools
import http.server
import os
import resource
import signal
import threading
import time
from pathlib import Path

import mmcv.runner
import numpy
import pytest
import torch
from mmcv_jobs import Regressor, assert_same_checkpoints, build_runner, installed, saved_in, train

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.mmcv import MMShardedModel
from anyshard.formats.contents import StoredTensor
from anyshard.ranks import rendezvous
from anyshard.tensors.synchronizer import Synchronizer
from parity import SHARDING_BACKENDS, TORCH, assert_close, seeded
from ranks import on_ranks, rank, run_on_ranks

OLDEST, NEWEST = SHARDING_BACKENDS[0], SHARDING_BACKENDS[-1]
ADAM = {"type": "AdamW", "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "paramwise_cfg": {"norm_decay_mult": 0.0}}
DATA = Path(__file__).parents[2] / "data"


def one_more_epoch(backend, folder, epochs, **options):
    with installed(backend, **options):
        runner = build_runner(backend, folder, epochs, ADAM, saving={"max_keep_ckpts": 1})
        if epochs > 1:
            runner.resume(str(folder / "latest.pth"))
        train(runner)


def test_a_run_moves_between_stock_mmcv_backends_rank_counts_and_formats(tmp_path):
    sharded = {"checkpoint_format": "sharded"}
    legs = [(None, 2, {}), (OLDEST, 3, {}), ("fsdp1", 2, sharded), (NEWEST, 3, sharded), ("ddp", 1, {}), (None, 2, {})]
    for epochs, (backend, ranks, options) in enumerate(legs, 1):

        def leg(backend=backend, epochs=epochs, options=options):
            one_more_epoch(None, tmp_path / "stock", epochs)
            one_more_epoch(backend, tmp_path / "ours", epochs, **options)

        run_on_ranks(ranks, leg)
        assert saved_in(tmp_path / "ours") == [f"epoch_{epochs}.pth", "latest.pth"]
        assert (tmp_path / "ours/latest.pth").is_dir() == bool(options)
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth")


@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(3)
def test_a_checkpoint_that_was_saved_with_local_parameters_resumes(checkpoint_format, tmp_path):
    for name, backend, saved_as in (("stock", None, "stock"), ("ours", NEWEST, checkpoint_format)):
        with installed(backend):
            runner = build_runner(backend, tmp_path / name, 2)
            start = str(DATA / f"openmmlab_local/mmcv_{saved_as}.pth")
            runner.register_hook(mmcv.runner.EMAHook(momentum=0.3, warm_up=2, resume_from=start), priority="HIGH")
            train(runner)
        assert saved_in(tmp_path / name) == ["epoch_2.pth", "latest.pth"]
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth")


@on_ranks(4)
def test_the_sharded_format_gathers_nothing_and_is_the_librarys_own(tmp_path):
    read, Synchronizer.read = Synchronizer.read, None
    with installed(NEWEST, checkpoint_format="Sharded", strategy="hybrid", shard_size=2):
        first = train(build_runner(NEWEST, tmp_path, 1, ADAM))
        whole, read_whole = [], StoredTensor.whole
        StoredTensor.whole = lambda stored: whole.append(stored.shape) or read_whole(stored)
        second = build_runner(NEWEST, tmp_path, 1, ADAM)
        second.resume(str(tmp_path / "latest.pth"))
    Synchronizer.read = read
    assert not [shape for shape in whole if len(shape) == 2]
    assert len(list((tmp_path / "epoch_1.pth").glob("*.safetensors"))) == 1 + 2  # the buffers, and each shard
    plain = ShardedModel(Regressor(), backend=OLDEST)
    assert plain.load(tmp_path / "latest.pth", mmcv.runner.build_optimizer(plain, dict(ADAM)))["meta"]["epoch"] == 1
    for model in (plain, second.model):
        assert_close(model.state_dict()["blocks.1.up.weight"], first.model.state_dict()["blocks.1.up.weight"], 0)


@pytest.mark.parametrize("backend", SHARDING_BACKENDS)
@on_ranks(3)
def test_load_from_takes_what_fits_and_strict_fails_on_every_rank(backend, tmp_path):
    source = seeded(Regressor, 7).state_dict()
    path = tmp_path / f"naïve weights {rank()}.pth"
    torch.save({f"module.{name}": value for name, value in {**source, "head.weight": torch.ones(2, 2)}.items()}, path)
    with installed(backend):
        runner = build_runner(backend, tmp_path)
        expected = {**source, "head.weight": runner.model.state_dict()["head.weight"]}
        runner.load_checkpoint(str(path))
        assert_close(dict(runner.model.state_dict()), expected, 0)
        assert any("size mismatch for head.weight" in line for line in runner.logger.handlers[0].lines) == (rank() == 0)
        with pytest.raises(ShardingError, match=r"size mismatch for head\.weight"):
            runner.load_checkpoint(str(path), strict=True)


class Settings:
    def __init__(self, trace=None):
        self.trace = trace

    def __reduce__(self):
        return (os.mkdir, (self.trace,)) if self.trace else (Settings, ())


@on_ranks(2)
def test_nothing_in_an_old_file_runs_and_our_files_hold_only_data(tmp_path):
    config = f"import os\nos.mkdir({str(tmp_path / 'config ran')!r})\ngpu_ids = range(0, 4)\n"
    meta = {"settings": Settings(str(tmp_path / "pickle ran")), "config": config, "score": numpy.float32(0.5)}
    with installed(None):
        train(build_runner(None, tmp_path, 1, saving={"meta": meta}))
    with installed(NEWEST):
        runner = build_runner(NEWEST, tmp_path, 2, saving={"meta": {"own": Settings(), "best": numpy.float64(0.25)}})
        runner.resume(str(tmp_path / "latest.pth"))
        assert runner.iter == 4  # mmcv doubles it, since the config names twice as many GPUs
        train(runner)
    assert not list(tmp_path.glob("* ran"))
    # The restricted reader of torch 1.13 knows no floats.
    meta = torch.load(tmp_path / "latest.pth", "cpu", weights_only=TORCH >= (2, 0))["meta"]
    assert (meta["score"], type(meta["best"]), meta["own"]["state"], meta["config"]) == (
        0.5,
        float,
        {"trace": None},
        config,
    )


@on_ranks(1)
def test_a_download_keeps_module_versions_and_runs_nothing(tmp_path):
    state = seeded(Regressor, 7).state_dict()
    torch.save({"state_dict": state, "meta": Settings(str(tmp_path / "ran"))}, tmp_path / "zoo.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ.update(TORCH_HOME=str(tmp_path / "cache"), no_proxy="127.0.0.1")
    with installed(NEWEST):
        loaded = mmcv.runner.load_checkpoint(model := Regressor(), f"http://127.0.0.1:{server.server_port}/zoo.pth")
    assert_close(model.state_dict(), state, 0)
    assert loaded["state_dict"]._metadata == state._metadata and not (tmp_path / "ran").exists()


@on_ranks(2)
def test_bad_files_are_refused(tmp_path):
    with installed(NEWEST):
        train(build_runner(NEWEST, tmp_path, 1))
        runner = build_runner(NEWEST, tmp_path, 2, ADAM | {"paramwise_cfg": None})
        with pytest.raises(ShardingError, match="paramwise_cfg of the saved run"):
            runner.resume(str(tmp_path / "latest.pth"))
        with pytest.raises(ShardingError, match="only one rank's pieces"):
            runner.resume(str(next((DATA / "legacy/fsdp2_mmcv_rank0_only_w2/checkpoint").glob("*.pth"))))
        (cut := tmp_path / f"cut{rank()}").write_bytes((tmp_path / "latest.pth").read_bytes()[:-200])
        with pytest.raises(ShardingError, match="cut short"):
            runner.resume(str(cut))


@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(2)
def test_a_full_disk_fails_on_every_rank_and_keeps_the_earlier_save(checkpoint_format, tmp_path):
    # No install(): the wrapper alone makes saving right.
    model, path = MMShardedModel(Regressor(), checkpoint_format=checkpoint_format, timeout=30), tmp_path / "model.pth"
    mmcv.runner.save_checkpoint(model, str(path), meta={"version": 1})
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    with pytest.raises((ShardingError, OSError), match="too large"):
        mmcv.runner.save_checkpoint(model, str(path), meta={"version": 2})
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    torch.distributed.barrier()
    assert saved_in(tmp_path) == ["model.pth"]
    assert mmcv.runner.load_checkpoint(model, str(path), strict=True)["meta"]["version"] == 1
    mmcv.runner.save_checkpoint(model, str(path), meta={"version": 3})
    assert mmcv.runner.load_checkpoint(model, str(path), strict=True)["meta"]["version"] == 3


@pytest.mark.parametrize(("backend", "late"), [("ddp", 0), (NEWEST, 1)])
@on_ranks(2)
def test_ranks_that_do_not_meet_at_a_save_leave_it_to_the_first(backend, late, tmp_path):
    rendezvous.PATIENCE = 0.1
    model = MMShardedModel(Regressor(), backend=backend, checkpoint_format="sharded", timeout=30)
    time.sleep(0.5 * (rank() == late))
    mmcv.runner.save_checkpoint(model, str(tmp_path / "model.pth"), meta={"rank": rank()})
    assert mmcv.runner.load_checkpoint(model, str(tmp_path / "model.pth"))["meta"]["rank"] == 0


@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(2)
def test_rank_0_saves_alone_outside_any_hook(checkpoint_format, tmp_path):
    rendezvous.PATIENCE = 0.1
    model = MMShardedModel(seeded(Regressor), checkpoint_format=checkpoint_format, timeout=30)
    if rank() == 0:
        mmcv.runner.save_checkpoint(model, str(tmp_path / "model.pth"))
    torch.distributed.barrier()
    mmcv.runner.load_checkpoint(plain := Regressor(), str(tmp_path / "model.pth"), strict=True)
    assert_close(plain.state_dict(), seeded(Regressor).state_dict(), 0)
