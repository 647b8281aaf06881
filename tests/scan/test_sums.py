"""Sums of norms and sizes over the ranks, which are right for pieces and wrong for global parameters."""

import textwrap

import pytest

from scan.scanning import FAIRSCALE, FSDP1, assert_finds_what_is_marked, report_of, write

SUMS = """
    import torch
    import torch.distributed as dist

    def squares_in_a_loop(model):
        total = torch.zeros(())
        for name, p in model.named_parameters():
            total += p.grad.norm() ** 2
        dist.all_reduce(total)  #> summed-norm
    def size(model):
        count = torch.tensor(sum(p.numel() for p in model.parameters()))
        torch.distributed.all_reduce(count, op=dist.ReduceOp.SUM)  #> summed-norm
    def gathered(optimizer):
        norms = []
        for group in optimizer.param_groups:
            for p in group["params"]:
                norms.append(torch.linalg.vector_norm(p.detach().float()))
        dist.all_gather(everyones, torch.stack(norms).norm())  #> summed-norm
    def in_one_branch(grads):
        if grads:
            total = sum((g * g).sum() for g in grads)
        else:
            total = torch.tensor(0.0)
        dist.reduce(total, 0)  #> summed-norm
    def what_clipping_returns(self):
        self.total = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0) ** 2
        return utils.all_reduce(self.total)  #> summed-norm
    def count(model):
        return sum(p.numel() for p in model.parameters())
    def through_a_function(model):
        dist.all_gather_object(everyones, count(model))  #> summed-norm
"""
RIGHT = """
    def losses(model, x):
        loss = model(x).square().sum() + 0.1 * sum(p.norm() for p in model.parameters())
        dist.all_reduce(loss)
        objective = model(x).norm() + model.head.weight.norm()
        objective.backward()
        dist.all_reduce(objective)
    def data(model, x):
        dist.all_reduce(torch.tensor(x.numel()))
        dist.all_reduce((x @ model.head.weight).norm())
    def no_sums(model):
        norm = model.clip_grad_norm_(1.0)
        dist.all_reduce(norm, op=dist.ReduceOp.MAX)
        dist.all_reduce(norm)
        norm /= dist.get_world_size()
        functools.reduce(operator.add, [p.numel() for p in model.parameters()])
    def gradients(model):
        flat = torch.zeros(sum(p.numel() for p in model.parameters()))
        dist.all_reduce(flat)
        for p in model.parameters():
            dist.all_reduce(p.grad)
    def a_variable_that_is_used_again(model, correct):
        value = model.head.weight.norm()
        value = correct.sum()
        dist.all_reduce(value)
"""
GLOBAL = [
    "import anyshard\nanyshard.ShardedModel(net)",
    "from anyshard import shard\nshard(net, config, **more)",
    "from anyshard.dropin.transformers import from_pretrained\nfrom_pretrained(name, backend='fsdp2')",
    "from anyshard.dropin.mmcv import MMShardedModel\nMMShardedModel(net)",
    "model_wrapper_cfg = dict(type='MMShardedModel')",
    "from anyshard import ShardConfig, ShardedModel\nShardedModel(net, ShardConfig.from_fairscale())",
    "from anyshard.dropin.fsdp1 import FullyShardedDataParallel as FSDP\nFSDP(net, parameters='global')",
]
NOT_GLOBAL = [
    "import anyshard\nanyshard.ShardedModel(net, parameters='local')",
    "import anyshard\nanyshard.ShardedModel(net, parameters=args.kind)",
    "import anyshard\nconfig = {'parameters': 'local'}\nanyshard.ShardedModel(net, config)",
    "from anyshard import ShardConfig, ShardedModel\nShardedModel(net, ShardConfig.from_fairscale(parameters='local'))",
    "import anyshard\nwrap = functools.partial(anyshard.shard, parameters='local')\nwrap(net)",
    "from anyshard.dropin.fairscale import FullyShardedDataParallel\nFullyShardedDataParallel(net)",
    "from anyshard.dropin.fsdp1 import FullyShardedDataParallel\nFullyShardedDataParallel(net)",
    "from anyshard.dropin.dinov2 import get_fsdp_wrapper\nget_fsdp_wrapper(config)(net)",
    "from anyshard.dropin.corenet import FullyShardedDataParallelWrapper as Wrapper\nWrapper(opts, net)",
    "import anyshard\nanyshard.init()",
    f"{FSDP1}FSDP(net)",
]


def assert_sums(folder, files):
    assert_finds_what_is_marked(folder, files, "kind", lambda each: each["kind"] == "summed-norm")


@pytest.mark.parametrize("sharding", GLOBAL)
def test_with_global_parameters_a_sum_is_found_in_any_file(sharding, tmp_path):
    assert_sums(tmp_path, {"train.py": sharding, "norms.py": SUMS + RIGHT})


@pytest.mark.parametrize("sharding", NOT_GLOBAL)
def test_with_pieces_it_is_right(sharding, tmp_path):
    assert_sums(tmp_path, {"train.py": sharding + textwrap.dedent(SUMS).replace("#>", "#")})


def test_with_both_kinds_only_code_that_has_no_pieces_is_flagged(tmp_path):
    total = "dist.all_reduce(model.head.weight.grad.norm())"
    files = {
        "new.py": f"import anyshard, norms\nnorms.new(anyshard.shard(net)), norms.both(net)\n{total}  #> summed-norm",
        "old.py": f"import anyshard, norms\nnorms.both(anyshard.shard(net, parameters='local'))\n{total}",
        "norms.py": f"def new(model):\n    {total}  #> summed-norm\ndef both(model):\n    {total}",
    }
    assert_sums(tmp_path, files)


def test_a_rewrite_keeps_the_pieces_that_a_sum_needs(tmp_path):
    total = "dist.all_reduce(model.head.weight.grad.norm())"
    write(tmp_path, {"train.py": f"{FAIRSCALE}model = FSDP(net)\n{total}"})
    report = report_of(tmp_path, "--fix")
    assert report["fixed"] and not report["findings"]
