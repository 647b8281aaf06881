"""Once an OpenMMLab launcher has found no GPU, code that asks for one gets the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from anyshard import patching
from anyshard.dropin.openmmlab.launching import use_cpu_for_gpu
from patch_tables import assert_table_is_true
from ranks import on_gpu, on_ranks

pytestmark = pytest.mark.skipif(on_gpu(), reason="it is for hosts without a GPU")


@on_ranks(1)
def test_each_way_to_ask_for_the_gpu_gives_the_cpu():
    patching.MADE.clear()
    use_cpu_for_gpu()
    x = torch.ones(2)
    made = [x.cuda(), x.cuda(1, non_blocking=True), nn.Linear(1, 1).cuda().weight]
    for device in ("cuda", "cuda:1", torch.device("cuda", 1), 1, torch.cuda.current_device()):
        made += [x.to(device), x.to(device=device), torch.tensor(1, device=device), x.new_ones(1, device=device)]
    made.append(nn.Linear(1, 1).to("cuda").weight)
    torch.cuda.set_device(0)
    torch.cuda.synchronize()
    assert {each.device.type for each in made} == {"cpu"} and not torch.cuda.is_available()
    assert x.to(torch.float64).dtype == torch.float64 and x.to("meta").is_meta and x.to(x) is x
    assert_table_is_true("OpenMMLab without a GPU", patching.MADE | {"mmcv.utils.config.Config.__setattr__"})


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 2, 4)])
@on_ranks(2)
def test_sync_batch_norm_is_batch_norm_on_the_joint_batch(shape):
    use_cpu_for_gpu()
    torch.manual_seed(0)
    plain, synced = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(3), nn.SyncBatchNorm(3)
    x, weights, mine = (
        torch.randn(shape, requires_grad=True),
        torch.randn(shape),
        [slice(2), slice(2, 5)][dist.get_rank()],
    )
    part = x[mine].detach().requires_grad_()
    expected, result = plain(x), synced(part)
    (expected * weights).sum().backward()
    (result * weights[mine]).sum().backward()
    dist.all_reduce(synced.weight.grad)
    torch.testing.assert_close(
        (result, part.grad, synced.weight.grad, synced.state_dict(), synced.eval()(part)),
        (expected[mine], x.grad[mine], plain.weight.grad, plain.state_dict(), plain.eval()(part)),
    )
