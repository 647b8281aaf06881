"""The code of mmcv that needs a GPU, real or simulated: the scatter to it, and the fp16 hooks' autocast."""

import mmcv.parallel._functions
import mmcv.runner
import pytest
import torch
from mmcv.parallel import DataContainer, collate, scatter_kwargs
from mmcv_jobs import Regressor, assert_same_checkpoints, build_runner, installed, read, train
from torch import nn

from anyshard.dropin.mmcv import MMShardedModel
from parity import BACKENDS, TORCH, WIDTH, Block, assert_close, assert_same_weights, generator_for, seeded, sgd
from ranks import device, on_ranks, rank, world

pytestmark = pytest.mark.gpu


def stock_scatter(batch):
    """From torch 2.1 on it needs one repair: torch wants a device where mmcv passes an index."""
    functions = mmcv.parallel._functions
    with pytest.MonkeyPatch.context() as patch:
        if TORCH >= (2, 1):
            patch.setattr(functions, "_get_stream", lambda index: torch.cuda.Stream(index))
        return scatter_kwargs((), batch, [device().index])[1][0]


def detection_batch(step, index):
    generator = generator_for(step, index)
    samples = [
        {
            "img": DataContainer(torch.randn(1, size, WIDTH, generator=generator), stack=True),
            "boxes": DataContainer(torch.randn(size, WIDTH, generator=generator)),
            "metas": DataContainer({"size": size, "mask": torch.ones(size)}, cpu_only=True),
        }
        for size in (1, 3)
    ]
    batch = collate(samples, 2)
    batch["img"].data[0] = batch["img"].data[0].pin_memory()  # so that its copy does not block
    return batch


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, img, boxes, metas):
        self.seen = {"img": img, "boxes": boxes, "metas": metas}
        return self.blocks(img).square().mean() + self.blocks(torch.cat(boxes)).mean() * metas[1]["size"]

    def train_step(self, data):
        return self(**data)


@on_ranks(2)
def test_data_containers_reach_the_gpu_as_in_stock_mmcv(backend):
    model, plain = MMShardedModel(seeded(Detector, rank()), backend=backend), seeded(Detector).to(device())
    optimizer, seen = sgd(model), []
    for step in range(3):  # the host compares nothing until the end, so that it runs ahead
        batch = detection_batch(step, rank())
        (model.train_step(batch) if step % 2 else model(**batch)).backward()
        seen.append(model.module.seen)
        optimizer.step()
        optimizer.zero_grad()
    optimizer = sgd(plain)
    for step in range(3):
        batches = [stock_scatter(detection_batch(step, index)) for index in range(world())]
        torch.testing.assert_close(seen[step], batches[rank()], rtol=0, atol=0, check_device=True)
        (sum(plain(**batch) for batch in batches) / world()).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (seen[0]["boxes"][1].device, seen[0]["metas"][1]["mask"].device.type) == (device(), "cpu")
    assert_same_weights(model, plain)


CLIP = {"max_norm": 0.3}
#: The first steps overflow.
DYNAMIC = {"init_scale": 2.0**18, "growth_interval": 3}
HOOKS = {
    "static": lambda: mmcv.runner.Fp16OptimizerHook(CLIP, loss_scale=512.0),
    "dynamic": lambda: mmcv.runner.Fp16OptimizerHook(CLIP, loss_scale=DYNAMIC),
    "cumulative": lambda: mmcv.runner.GradientCumulativeFp16OptimizerHook(2, grad_clip=CLIP, loss_scale=DYNAMIC),
}


def train_and_resume(hook, folder, backends):
    """The dtypes that the head computed in, and the loss scale after each leg."""
    dtypes, scales = set(), []
    for leg, backend in enumerate(backends, 1):
        with installed(backend):
            runner = build_runner(backend, folder, 4 * leg, step=HOOKS[hook]())
            runner.model.module.head.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
            if leg > 1:
                runner.resume(str(folder / "latest.pth"))
            scales.append(train(runner).meta["fp16"]["loss_scaler"])
    return dtypes, scales


@pytest.mark.parametrize("hook", HOOKS)
@on_ranks(2)
def test_fp16_hooks_train_and_resume_as_in_stock_mmcv(hook, backend, tmp_path):
    stock = train_and_resume(hook, tmp_path / "stock", [None, None])
    ours = train_and_resume(hook, tmp_path / "ours", [backend, BACKENDS[BACKENDS.index(backend) - 1]])
    dtypes, scalers = ours
    assert dtypes == stock[0] == {torch.float16}
    assert [each["scale"] for each in scalers] == [each["scale"] for each in stock[1]]
    assert scalers[0]["scale"] == 512 if hook == "static" else scalers[0]["scale"] < DYNAMIC["init_scale"]
    assert_same_checkpoints(tmp_path / "ours/latest.pth", tmp_path / "stock/latest.pth", 2e-3)
    trained = read(tmp_path / "ours/latest.pth")["state_dict"]["head.weight"]
    with pytest.raises(AssertionError):
        assert_close(trained, seeded(Regressor).head.weight.detach(), 2e-3)
