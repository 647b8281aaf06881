import argparse
import collections
import importlib
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asking about CUDA must not spoil it for forked ranks

import pytest

import simulator

# The simulated GPU must be there before torch is imported, which is before pytest has read its options.
_early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
_early.add_argument("--simulated-gpus", type=int)
if _gpus := _early.parse_known_args()[0].simulated_gpus:
    simulator.activate(_gpus)

import torch  # noqa: E402

pytest.register_assert_rewrite("parity")
from parity import BACKENDS, SHARDING_BACKENDS, TORCH  # noqa: E402
from ranks import on_gpu, run_in_fork  # noqa: E402

QUICK_CASES = 2
if TORCH < (2, 4):  # it imports FSDP2
    collect_ignore = ["meshes/test_fsdp2.py"]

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
torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()  # unlike Adam's, this step leaves CUDA alone


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cpu", "cuda"), help="where the ranks train; cpu unless GPUs are simulated")
    parser.addoption("--simulated-gpus", type=int, metavar="N", help="simulate N GPUs, and fail on any fault they see")
    parser.addoption("--quick", action="store_true", help="run every test, but on one backend and in few of its cases")


def pytest_configure(config):
    if config.getoption("--simulated-gpus") and not simulator.is_active():
        raise pytest.UsageError("--simulated-gpus works only on the command line.")
    config.option.device = config.option.device or ("cuda" if simulator.is_active() else "cpu")
    os.environ["ANYSHARD_TEST_DEVICE"] = config.option.device
    config.addinivalue_line(
        "markers", "unforked: uses CUDA only on ranks, so it may cache and record in pytest's process"
    )
    config.addinivalue_line("markers", "simulated: needs the simulated GPU, and is deselected without it")
    config.addinivalue_line("markers", "gpu: needs a GPU, real or simulated, and is deselected without one")


def pytest_report_header():
    return f"simulated GPUs: {torch.cuda.device_count()}" if simulator.is_active() else None


def pytest_collection_modifyitems(config, items):
    available = {"gpu": on_gpu(), "simulated": on_gpu() and simulator.is_active()}
    lacking = {marker for marker, is_available in available.items() if not is_available}
    unfit = {item for item in items if any(map(item.get_closest_marker, lacking))}
    if config.getoption("--quick"):
        unfit |= _on_further_backends([item for item in items if item not in unfit])
        unfit |= _further_cases([item for item in items if item not in unfit])
    config.hook.pytest_deselected(items=list(unfit))
    items[:] = [item for item in items if item not in unfit]


def _backend_of(item):
    given = getattr(getattr(item, "callspec", None), "params", {})
    return given.get("backend", given.get("sharding_backend"))


def _on_further_backends(items):
    """The sharding backends take turns from case to case, and from release to release. ddp goes another way."""
    cases = collections.defaultdict(list)
    for item in items:
        if _backend_of(item) in SHARDING_BACKENDS:
            cases[item.path, item.name.replace(_backend_of(item), "")].append(item)
    turns = enumerate(cases.values(), TORCH[1] // 2)
    return {item for turn, case in turns for item in case if item is not case[turn % len(case)]}


def _further_cases(items):
    """Outside the core, a test that starts ranks keeps a few of its cases, evenly spaced."""
    tests = collections.defaultdict(list)
    for item in items:
        if (_backend_of(item) or item.get_closest_marker("unforked")) and not item.get_closest_marker("core"):
            tests[item.path, item.originalname].append(item)
    kept = {cases[len(cases) * turn // QUICK_CASES] for cases in tests.values() for turn in range(QUICK_CASES)}
    return {item for cases in tests.values() for item in cases} - kept


def pytest_pyfunc_call(pyfuncitem):
    """Once a process has used CUDA its forks cannot, and even backward() or Adam on the CPU counts as a use."""
    if not on_gpu() or pyfuncitem.get_closest_marker("unforked"):
        return None
    run_in_fork(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})
    return True


@pytest.fixture(autouse=True)
def _fixtures_leave_cuda_alone():
    assert not (on_gpu() and torch.cuda.is_initialized()), "a fixture or an import used CUDA, so no rank can"


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=SHARDING_BACKENDS)
def sharding_backend(request):
    return request.param


@pytest.fixture(params=["global", "local"])
def kind(request):
    """The `parameters` option."""
    return request.param
