"""No public name or argument of mmengine's wrappers is taken and dropped."""

import pytest
from mmengine.model import MMDistributedDataParallel, MMSeparateDistributedDataParallel
from torch.nn.parallel import DistributedDataParallel

from anyshard.dropin import mmengine
from parity import Block
from ranks import on_ranks
from signatures import (
    REQUIRED,
    assert_refuses_arguments,
    honoured,
    in_place_of_ddp,
    listed_arguments,
    listed_members,
    tuned,
    use_members,
)

OWN_ARGUMENTS = {
    "module": honoured(REQUIRED),
    **dict.fromkeys(("detect_anomalous_params", "broadcast_buffers", "find_unused_parameters"), honoured(False)),
}
STEPS = {"train_step": honoured("data optim_wrapper"), "val_step": honoured("data"), "test_step": honoured("data")}


@pytest.mark.core
@pytest.mark.parametrize("cls", [MMDistributedDataParallel, MMSeparateDistributedDataParallel])
@on_ranks(1)
def test_the_wrappers(cls):
    inherited, members = in_place_of_ddp("no_sync", "broadcast_buffers")
    listed_arguments(cls, OWN_ARGUMENTS)
    inherited, members = listed_arguments(DistributedDataParallel, inherited), listed_members(cls, members | STEPS)
    mmengine.install()
    assert_refuses_arguments(inherited, lambda **given: cls(Block(), **given))
    use_members(members, cls(Block(), **tuned(inherited)))
