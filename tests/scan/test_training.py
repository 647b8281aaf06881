"""A script trains to the same weights on real fairscale and, after --fix, on the drop-in."""

import contextlib
import runpy
import sys

import pytest

from anyshard.dropin import fairscale as drop_in
from anyshard.versions import cpu
from parity import Net, assert_close, seeded
from ranks import device, run_on_ranks
from scan.scanning import report_of, write

TRAINING = """
import torch
from parity import seeded, token_loss
from ranks import device, rank
from sharded_net import build

model = seeded(lambda: build(device()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
for step in range(3):
    with model.no_sync():
        token_loss(model, 2 * step, rank()).backward()
    token_loss(model, 2 * step + 1, rank()).backward()
    squares = sum(p.grad.square().sum() for p in model.parameters() if p.grad is not None)
    torch.distributed.all_reduce(squares)
    optimizer.param_groups[0]["lr"] = 0.1 / squares.sqrt().item()
    optimizer.step()
    optimizer.zero_grad()
weights = model.state_dict()
"""
MODELS = {
    "wraps by hand": """
        from fairscale.nn import Pipe, checkpoint_wrapper, enable_wrap, wrap
        from parity import Block, Net
        try:
            from fairscale.nn.data_parallel import FullyShardedDataParallel as FSDP
        except ImportError:
            FSDP = object

        class Mine(FSDP):
            pass

        def build(device):
            with enable_wrap(wrapper_cls=Mine, compute_device=device, reshard_after_forward=False):
                return wrap(Net(lambda: wrap(checkpoint_wrapper(Block().to(device)))).to(device))
    """,
    "wraps by size, through the module": """
        import functools
        import fairscale.nn as fnn
        from parity import Net

        def build(device):
            policy = functools.partial(fnn.default_auto_wrap_policy, min_num_params=90)
            with fnn.enable_wrap(wrapper_cls=fnn.FullyShardedDataParallel, compute_device=device):
                net = fnn.auto_wrap(Net().to(device), auto_wrap_policy=policy)
            return fnn.FullyShardedDataParallel(net, compute_device=device, flatten_parameters=False)
    """,
}


def train(folder):
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    with cpu.for_stock_fairscale() if device().type == "cpu" else contextlib.nullcontext():
        names = runpy.run_path(str(folder / "train.py"))
    wraps = [each for each in names["model"].modules() if hasattr(type(each), "summon_full_params")]
    are_drop_ins = [isinstance(each, drop_in.FullyShardedDataParallel) for each in wraps]
    return are_drop_ins, {name: value.cpu() for name, value in names["weights"].items()}


@pytest.mark.parametrize("case", MODELS)
def test_a_rewritten_script_trains_to_the_same_weights(case, tmp_path):
    write(tmp_path, {"train.py": TRAINING, "sharded_net.py": MODELS[case]})
    before = run_on_ranks(3, train, tmp_path)
    assert report_of(tmp_path, "--fix")["fixed"] == [str(tmp_path / "sharded_net.py")]
    for (were_drop_ins, old), (are_drop_ins, new) in zip(before, run_on_ranks(3, train, tmp_path)):
        assert len(were_drop_ins) == len(are_drop_ins) > 1
        assert all(are_drop_ins)
        assert not any(were_drop_ins)
        assert_close(new, old, 1e-6)
        assert (new["head.bias"] - seeded(Net).head.bias).abs().max() > 1e-3
