"""mmengine's Runner on a sharded model, beside the same job on stock mmengine and DistributedDataParallel."""

import contextlib
import os
import time
from pathlib import Path

import mmcv
import pytest
import torch
import torch.distributed as dist
from mmengine.dist import is_main_process, master_only
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel, MMDistributedDataParallel, is_model_wrapper
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import FlexibleRunner, Runner
from torch import nn

import anyshard.dropin.mmcv
from anyshard import ShardedModel, ShardingError
from anyshard.dropin import mmengine as dropin
from parity import BACKENDS, SHARDING_BACKENDS, TORCH, WIDTH, Block, assert_close, seeded, vectors
from ranks import device, on_ranks, rank, run_on_ranks, world
from test_docs import blocks_of

NEWEST = SHARDING_BACKENDS[-1]
DATA = Path(__file__).parents[2] / "data"


class Regressor(BaseModel):
    def __init__(self):
        super().__init__(init_cfg=[{"type": "Normal", "layer": "Linear", "std": 0.3, "bias": 0.1}])
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1)
        self.blocks[0].norm.requires_grad_(False)

    def forward(self, x, mode):
        errors = (self.head(self.norm(self.blocks(x))).squeeze(1) - x.sum(1).tanh()).square()
        return {"loss": errors.mean()} if mode == "loss" else errors.tolist()


class MeanError(BaseMetric):
    default_prefix = "mean"

    def process(self, data_batch, data_samples):
        self.results.extend(data_samples)

    def compute_metrics(self, results):
        return {"loss": sum(results) / len(results)}


class StockDDP(MMDistributedDataParallel):
    """The Runner passes a GPU's index even on the CPU."""

    def __init__(self, module, device_ids, **keywords):
        super().__init__(module, device_ids=device_ids if device().type == "cuda" else None, **keywords)


MODEL_WRAPPERS.register_module(module=StockDDP)


@contextlib.contextmanager
def installed(backend, **options):
    """With no backend, stock mmengine runs. From torch 2.6 on it cannot read its own files unless torch trusts them."""
    os.environ.update(LOCAL_RANK=str(rank()), TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=str(int(not backend)))
    sleep = time.sleep
    time.sleep = lambda seconds: None if seconds == 2 else sleep(seconds)
    if backend:
        dropin.install(backend=backend, timeout=30, **options)
    try:
        yield
    finally:
        dropin.uninstall()
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "0"


def loader(count):
    samples = [{"x": x} for x in vectors(shape=(count, WIDTH)).cpu()]
    return torch.utils.data.DataLoader(samples, 4, sampler=range(rank(), count, world()))


def build_runner(backend, folder, epochs=2, cfg=None, **changes):
    groups = {"norm_decay_mult": 0.0, "custom_keys": {"blocks.1.up": {"lr_mult": 0.1}}}
    stock = {} if backend else {"model_wrapper_cfg": {"type": "StockDDP", "broadcast_buffers": False}}
    uneven = loader(8 * world() + 1)  # rank 0 has one batch more
    arguments = {
        "model": seeded(Regressor, rank()),
        "work_dir": str(folder),
        **{"train_dataloader": loader(16 * world()), "train_cfg": {"by_epoch": True, "max_epochs": epochs}},
        **{"val_dataloader": uneven, "val_cfg": {}, "val_evaluator": [MeanError()]},
        **{"test_dataloader": uneven, "test_cfg": {}, "test_evaluator": [MeanError()]},
        "optim_wrapper": {
            "optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.5, "weight_decay": 0.01},
            **{"paramwise_cfg": groups, "clip_grad": {"max_norm": 0.3}, "accumulative_counts": 2},
        },
        "param_scheduler": {"type": "MultiStepLR", "milestones": [1]},
        "default_hooks": {
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "max_keep_ckpts": 1, "save_best": "auto"}
        },
        "custom_hooks": [{"type": "EMAHook", "momentum": 0.3}],
        **{"launcher": "pytorch", "randomness": {"seed": 0, "diff_rank_seed": True}, "log_level": "ERROR"},
        "experiment_name": f"{folder.name}{time.monotonic_ns()}",
        "cfg": {**stock, **(cfg or {})},
    }
    runner = Runner(**{**arguments, **changes})
    assert isinstance(runner.model, ShardedModel) == bool(backend)
    return runner


def train(runner):
    runner.train()
    dist.barrier()
    return runner


def saved_in(folder):
    return sorted(path.name for path in folder.iterdir() if ".pth" in path.name)


def read(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def assert_same_checkpoints(folder, name, tolerance=1e-5):
    ours, stock = (read(folder / each / name) for each in ("ours", "stock"))
    assert ours.keys() == stock.keys() and ours["meta"].keys() == stock["meta"].keys()
    for key in ours.keys() & {"state_dict", "ema_state_dict"}:
        assert list(ours[key]) == list(stock[key])
        assert_close(ours[key], stock[key], tolerance)
    if "optimizer" in stock:
        assert_close(ours["optimizer"]["state"], stock["optimizer"]["state"], tolerance)
        assert ours["optimizer"]["param_groups"] == stock["optimizer"]["param_groups"]
        assert ours["param_schedulers"] == stock["param_schedulers"]


def history(runner, key):
    return runner.message_hub.get_scalar(key).data[0].tolist()


def train_resume_and_test(folder, first, second):
    with installed(first):
        train(build_runner(first, folder, 1))
    with installed(second):
        runner = train(build_runner(second, folder, 2, resume=True))
        return runner.test(), history(runner, "train/grad_norm"), history(runner, "train/loss")


@pytest.fixture(scope="module")
def replicated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return folder, run_on_ranks(2, train_resume_and_test, folder, None, None)


@pytest.mark.parametrize("checkpoint_format", ["stock", "sharded"])
@on_ranks(3)
def test_a_checkpoint_that_was_saved_with_local_parameters_resumes(checkpoint_format, tmp_path):
    hooks = {"checkpoint": {"type": "CheckpointHook", "interval": 1}}
    for name, backend, saved_as in (("stock", None, "stock"), ("ours", NEWEST, checkpoint_format)):
        start = str(DATA / f"openmmlab_local/mmengine_{saved_as}.pth")
        with installed(backend):
            train(build_runner(backend, tmp_path / name, 2, resume=True, load_from=start, default_hooks=dict(hooks)))
        assert saved_in(tmp_path / name) == ["epoch_2.pth"]
    assert_same_checkpoints(tmp_path, "epoch_2.pth")


@on_ranks(2)
def test_a_rank_may_have_no_batch_to_validate(tmp_path):
    results = []
    for backend in None, NEWEST:
        with installed(backend):
            changes = {"model": seeded(Regressor), "val_dataloader": loader(1), "default_hooks": {}}
            results.append(build_runner(backend, tmp_path, **changes).val())
    assert results[0]
    assert_close(*results)


def test_it_initialises_trains_validates_and_resumes_on_another_backend(backend, replicated, tmp_path):
    folder, expected = replicated
    (tmp_path / "stock").symlink_to(folder)
    following = BACKENDS[BACKENDS.index(backend) - 1]
    assert_close(run_on_ranks(2, train_resume_and_test, tmp_path / "ours", backend, following), expected)
    _, norms, losses = expected[0]
    assert len(losses) == 8 and max(norms) > 0.3
    names = saved_in(folder)
    assert names == saved_in(tmp_path / "ours") and len(names) == 2
    for name in names:
        assert_same_checkpoints(tmp_path, name)
    if TORCH >= (2, 0):  # the restricted reader of torch 1.13 knows no floats
        assert torch.load(tmp_path / "ours/epoch_2.pth", weights_only=True)["meta"]["epoch"] == 2


def test_a_run_moves_between_stock_mmengine_rank_counts_and_formats(tmp_path):
    average = {"type": "EMAHook", "momentum": 0.3, "update_buffers": True, "begin_iter": 3}

    def leg(epochs, backend, checkpoint_format):
        for name, chosen in (("stock", None), ("ours", backend)):
            with installed(chosen, checkpoint_format=checkpoint_format):
                train(build_runner(chosen, tmp_path / name, epochs, resume=True, custom_hooks=[dict(average)]))

    legs = [
        (None, 1, "stock"),
        (NEWEST, 3, "sharded"),
        ("fsdp1", 2, "sharded"),
        ("fairscale", 2, "stock"),
        (None, 1, "stock"),
    ]
    for epochs, (backend, ranks, checkpoint_format) in enumerate(legs, 1):
        run_on_ranks(ranks, leg, epochs, backend, checkpoint_format)
        assert saved_in(tmp_path / "ours") == saved_in(tmp_path / "stock")
        assert (tmp_path / f"ours/epoch_{epochs}.pth").is_dir() == (checkpoint_format == "sharded")
    assert_same_checkpoints(tmp_path, "epoch_5.pth")


#: With a dynamic scale, the first steps overflow.
AMP = {
    "dynamic": {"loss_scale": {"init_scale": 2.0**18, "growth_interval": 2}},
    "unclipped": {"loss_scale": {"init_scale": 2.0**18, "growth_interval": 2}, "clip_grad": None},
    "static": {"loss_scale": 512.0},
    "bf16": {"dtype": "bfloat16"},
}


def train_with_amp(setting, folder, backends):
    """The dtypes that the head computed in, the scaler's state and the validation's result."""
    dtypes = set()
    for leg, backend in enumerate(backends, 1):
        wrapper = {"type": "AmpOptimWrapper", "optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.5}}
        wrapper |= {"clip_grad": {"max_norm": 0.3}, "accumulative_counts": 2, **AMP[setting]}
        with installed(backend):
            runner = build_runner(backend, folder, 3 * leg, optim_wrapper=wrapper, val_cfg={"fp16": True}, resume=True)
            runner.model.module.head.register_forward_hook(
                lambda head, args, output: dtypes.add((head.training, output.dtype))
            )
            train(runner)
    return dtypes, runner.optim_wrapper.loss_scaler.state_dict(), history(runner, "val/mean/loss")


@pytest.mark.gpu
@pytest.mark.parametrize("setting", AMP)
@on_ranks(2)
def test_the_amp_wrapper_trains_and_resumes_as_in_stock_mmengine(setting, backend, tmp_path):
    stock = train_with_amp(setting, tmp_path / "stock", [None, None])
    ours = train_with_amp(setting, tmp_path / "ours", [backend, BACKENDS[BACKENDS.index(backend) - 1]])
    dtypes, scaler, losses = ours
    assert dtypes == stock[0] and (True, torch.bfloat16 if setting == "bf16" else torch.float16) in dtypes
    assert scaler == stock[1] and scaler["scale"] < 2**18
    assert_close(losses, stock[2], 2e-3)
    assert_same_checkpoints(tmp_path, "epoch_6.pth", 2e-3)


class Snapshots(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if is_main_process() and runner.iter == 1:
            runner.save_checkpoint(runner.work_dir, "early.pth")

    @master_only
    def after_train(self, runner):
        torch.save(runner.model.module.state_dict(), f"{runner.work_dir}/final.pt")

    def before_save_checkpoint(self, runner, checkpoint):
        checkpoint["meta"]["total"] = sum(float(p.sum()) for p in runner.model.parameters())


@on_ranks(2)
def test_the_wrapper_in_a_config_needs_no_install(tmp_path):
    from anyshard.dropin.mmengine import MMShardedModel

    exec(blocks_of("mmcv")[1], config := {})
    wrapper = {**config["model_wrapper_cfg"], "backend": NEWEST}
    for name, cfg in (("stock", {}), ("ours", {"model_wrapper_cfg": wrapper})):
        with installed(None):
            cfg["activation_checkpointing"] = ["blocks.1"]
            runner = train(build_runner(name == "ours", tmp_path / name, 1, cfg, custom_hooks=[Snapshots()]))
    assert type(runner.model) is MMShardedModel and is_model_wrapper(runner.model)
    assert_same_checkpoints(tmp_path, "early.pth")
    assert_close(read(tmp_path / "ours/final.pt"), read(tmp_path / "stock/final.pt"))
    totals = (read(tmp_path / name / "epoch_1.pth")["meta"]["total"] for name in ("ours", "stock"))
    assert_close(*totals)


class Adversaries(BaseModel):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = Block(), nn.Sequential(Block(), nn.Linear(WIDTH, 1))

    def forward(self, x, mode):
        return self.critic(self.generator(x)).mean()

    def train_step(self, data, optim_wrapper):
        x = self.data_preprocessor(data, True)["x"]
        optim_wrapper["critic"].zero_grad()
        optim_wrapper["critic"].update_params(self.critic(self.generator(x).detach()).square().mean())
        optim_wrapper["generator"].update_params(loss := -self(x, "loss"))
        return {"loss": loss}


@on_ranks(2)
def test_a_model_with_a_step_and_optimizers_of_its_own(tmp_path):
    def optimizers(model):
        children = {"generator": model.generator, "critic": model.critic}
        return {name: OptimWrapper(torch.optim.SGD(child.parameters(), 0.1, 0.5)) for name, child in children.items()}

    unused = dict.fromkeys(("val_dataloader", "val_cfg", "val_evaluator", "custom_hooks", "param_scheduler"))
    cfg = {"model_wrapper_cfg": {"type": "MMSeparateDistributedDataParallel"}}
    with installed(NEWEST):
        for epochs in (1, 2):
            model = seeded(Adversaries, rank())
            wrappers = OptimWrapperDict(**optimizers(model))
            runner = build_runner(
                NEWEST, tmp_path, epochs, cfg, model=model, optim_wrapper=wrappers, resume=True, **unused
            )
            train(runner)
    plain = seeded(Adversaries).to(device())
    wrappers, batches = optimizers(plain), [None] * world()
    dist.all_gather_object(batches, [batch["x"] for batch in runner.train_dataloader])
    for parts in list(zip(*batches)) * 2:
        plain.train_step({"x": torch.cat(parts)}, wrappers)
    assert_close(runner.model.state_dict(), plain.state_dict())


@on_ranks(2)
def test_a_model_from_the_meta_device_keeps_the_weights_that_init_gave_it(tmp_path):
    state = seeded(Regressor).state_dict()
    torch.save(state, path := tmp_path / f"weights{rank()}.pth")
    model = dropin.MMShardedModel(Regressor().to("meta"), init=path)
    with installed(None):
        runner = train(build_runner(NEWEST, tmp_path, 1, model=model))
    frozen = "blocks.0.norm.weight"
    assert_close(runner.model.state_dict()[frozen], state[frozen], 0)
    assert not model.module.is_init


class Convolves(Regressor):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.stem = nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1))

    def train(self, mode=True):
        super().train(mode).stem.eval()
        return self

    def forward(self, x, mode):
        return super().forward(self.stem(x[:, None])[:, 0], mode)


@pytest.mark.skipif(TORCH < (2, 1), reason="mmengine needs a newer torch for these settings")
@pytest.mark.parametrize("cfg", [{"compile": {"backend": "eager"}}, {"efficient_conv_bn_eval": ["stem"]}], ids=str)
@on_ranks(2)
def test_settings_that_trace_the_model(cfg, tmp_path):
    for name, backend in ("stock", None), ("ours", NEWEST):
        with installed(backend):
            train(build_runner(backend, tmp_path / name, 1, cfg, model=seeded(Convolves), custom_hooks=None))
    assert_same_checkpoints(tmp_path, "epoch_1.pth")


@on_ranks(2)
def test_the_flexible_runner_trains_and_resumes(tmp_path):
    for name, backend in ("stock", None), ("ours", NEWEST):
        for epochs in 1, 2:
            with installed(backend):
                runner = FlexibleRunner(
                    seeded(Regressor),
                    work_dir=str(tmp_path / name),
                    **{"train_dataloader": loader(16), "train_cfg": {"by_epoch": True, "max_epochs": epochs}},
                    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.5}},
                    param_scheduler={"type": "MultiStepLR", "milestones": [1]},
                    strategy={"type": "DDPStrategy", "model_wrapper": None if backend else {"type": "StockDDP"}},
                    **{"launcher": "pytorch", "randomness": {"seed": 0}, "log_level": "ERROR", "resume": True},
                    experiment_name=f"{name}{epochs}",
                )
                assert isinstance(train(runner).model, ShardedModel) == bool(backend)
    ours, stock = (read(tmp_path / name / "epoch_2.pth") for name in ("ours", "stock"))
    assert_close({f"module.{name}": value for name, value in ours["state_dict"].items()}, dict(stock["state_dict"]))
    assert_close(ours["optimizer"]["state"], stock["optimizer"]["state"])


@on_ranks(2)
def test_refusals_and_uninstall(tmp_path):
    with installed(NEWEST, checkpoint_format="sharded"):
        with pytest.raises(ShardingError, match=r"parameters='local'.*without that option"):
            build_runner(NEWEST, tmp_path, cfg={"model_wrapper_cfg": {"type": "MMShardedModel", "parameters": "local"}})
        with pytest.raises(ShardingError, match="Use mmengine's Runner"):
            FlexibleRunner(
                Regressor(),
                work_dir=str(tmp_path),
                **{"test_dataloader": loader(4), "test_cfg": {}, "test_evaluator": [MeanError()]},
                **{"strategy": {"type": "DDPStrategy"}, "launcher": "pytorch"},
            ).test()
    assert not isinstance(MMDistributedDataParallel(Regressor().to(device())), ShardedModel)


@on_ranks(1)
def test_the_mmcv_drop_in_serves_1_x_and_sends_2_x_here():
    is_second = mmcv.__version__.startswith("2.")
    for use in (anyshard.dropin.mmcv.install, lambda: anyshard.dropin.mmcv.MMShardedModel(Regressor())):
        with pytest.raises(ShardingError, match=r"dropin\.mmengine") if is_second else contextlib.nullcontext():
            use()
