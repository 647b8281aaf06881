"""Lets a stock OpenMMLab script run on CPU ranks under torch's own DDP. It is for the stock runs alone.

The CPU stands in for the GPU as it does under `anyshard run`. tests/dropin/test_cpu_for_gpu.py checks that part.
"""

import importlib.util
import os

from torch.nn.parallel import DistributedDataParallel

from anyshard.dropin.openmmlab.launching import join_torchrun

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the packages are older than torch's safe default
construct = DistributedDataParallel.__init__


def construct_on_cpu(self, module, device_ids=None, **options):
    construct(self, module, **options)


def unpacking(step):
    def unpacked(self, *args, **kwargs):
        (args,), (kwargs,) = self.scatter(args, kwargs, [-1])
        return step(self, *args, **kwargs)

    return unpacked


DistributedDataParallel.__init__ = construct_on_cpu
DistributedDataParallel._passing_sync_batchnorm_handle = lambda self, module: None  # it only refuses the CPU

if importlib.util.find_spec("mmcv.runner"):
    from mmcv.parallel import MMDistributedDataParallel
    from mmcv.runner import dist_utils as launchers

    MMDistributedDataParallel._use_replicated_tensor_module = False  # gone since torch 2.1
    for name in ("train_step", "_run_ddp_forward"):
        setattr(MMDistributedDataParallel, name, unpacking(getattr(MMDistributedDataParallel, name)))
else:
    from mmengine.dist import utils as launchers

launchers._init_dist_pytorch = lambda backend, **options: join_torchrun(None, backend, **options)
