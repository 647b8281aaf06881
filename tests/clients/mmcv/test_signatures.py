"""No public name or argument of mmcv's wrapper is taken and dropped."""

import pytest
from mmcv.parallel import MMDistributedDataParallel
from torch.nn.parallel import DistributedDataParallel

from anyshard.dropin import mmcv
from parity import Block
from ranks import on_ranks
from signatures import (
    assert_refuses_arguments,
    honoured,
    in_place_of_ddp,
    listed_arguments,
    listed_members,
    tuned,
    use_members,
)


@pytest.mark.core
@on_ranks(1)
def test_the_wrapper():
    arguments, members = in_place_of_ddp("no_sync", "broadcast_buffers", "scatter", "to_kwargs")
    assert MMDistributedDataParallel.__init__ is DistributedDataParallel.__init__
    arguments = listed_arguments(MMDistributedDataParallel, arguments)
    members = listed_members(MMDistributedDataParallel, {**members, "train_step": honoured(), "val_step": honoured()})
    mmcv.install()
    assert_refuses_arguments(arguments, lambda **given: MMDistributedDataParallel(Block(), **given))
    model = MMDistributedDataParallel(Block(), **tuned(arguments), forward_sync_buffers=False)
    use_members(members, model)
    assert not model.broadcast_buffers and model.to_kwargs((1,), {"a": 2}, -1) == (((1,),), ({"a": 2},))
