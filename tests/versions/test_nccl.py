"""Our private calls, on the real NCCL classes of a CUDA build. None of this needs a GPU."""

import datetime

import pytest
import torch
import torch.distributed as dist

from anyshard.versions import groups, nccl
from parity import TORCH
from ranks import run_in_fork

pytestmark = [pytest.mark.core, pytest.mark.skipif(torch.version.cuda is None, reason="a CPU build has no NCCL")]


def test_the_names_that_we_use_are_there():
    backend = dist.ProcessGroupNCCL2 if TORCH >= (2, 15) else dist.ProcessGroupNCCL
    assert hasattr(backend, "options") and hasattr(backend.Options(), "_timeout")
    assert hasattr(backend, "_get_sequence_number_for_group")
    assert hasattr(backend, "abort") == nccl.CAN_ABORT
    assert hasattr(backend, "_group_start") == hasattr(backend, "_group_end") == (TORCH < (2, 15))  # as simulated
    assert hasattr(torch._C._distributed_c10d._ProcessGroupWrapper, "wrapped_pg")
    assert hasattr(torch._C, "_cuda_hasPrimaryContext")
    assert hasattr(dist.distributed_c10d, "_get_split_source") or TORCH < (2, 3)
    assert bool(nccl.options_for(torch.device("cuda", 0))) == (TORCH >= (2, 15))


@pytest.mark.unforked
@pytest.mark.skipif(TORCH < (2, 15), reason="earlier releases make no NCCL group without a GPU")
@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_a_real_group_tells_its_timeout_and_is_aborted(level):
    def job():
        dist.set_debug_level(getattr(dist.DebugLevel, level))
        timeout = datetime.timedelta(seconds=20)
        # With this flag torch makes the group and leaves the device alone.
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "enable_reconfigure": True}
        dist.init_process_group("nccl", timeout=timeout, **options)
        group = dist.group.WORLD
        assert groups.backend_names(group) == {"cuda": "nccl"}
        assert groups.timeout_of(group) == timeout
        assert groups.collectives_started(group) == 0
        groups.interrupt([group])
        assert group._get_backend(torch.device("cuda")).get_error().name == "COMM_ERROR"

    run_in_fork(job)
