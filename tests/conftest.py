import importlib
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asking about CUDA must not spoil it for forked ranks

import pytest
import torch

pytest.register_assert_rewrite("parity")
from parity import BACKENDS, SHARDING_BACKENDS  # noqa: E402

# Imported before any fork, or every rank of every test would spend seconds on them.
for name in ("anyshard.model", "fairscale.nn", "torch.distributed.fsdp"):
    importlib.import_module(name)
if "fsdp2" in BACKENDS:
    importlib.import_module("torch.distributed._composable.fsdp")
    if not torch.cuda.device_count():
        # Fake tensors leave a CUDA build with a pretended GPU. Autograd counts devices once, so let it count none.
        torch.ones((), requires_grad=True).backward()
    with torch._subclasses.FakeTensorMode():
        torch.empty(1).detach()
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), default="cpu", help="where the ranks train")


def pytest_configure(config):
    os.environ["ANYSHARD_TEST_DEVICE"] = config.getoption("--device")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=SHARDING_BACKENDS)
def sharding_backend(request):
    return request.param
