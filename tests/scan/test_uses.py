import pytest

from scan.scanning import assert_finds_what_is_marked, report_of, write

ONE_FILE = {
    "import as": """
        import fairscale.nn.data_parallel as dp
        import torch.distributed.fsdp as sharding
        a = dp.FullyShardedDataParallel(m)  #> fairscale
        b = sharding.FullyShardedDataParallel(m)  #> fsdp1
        sharding.fully_shard(m)  #> fsdp2
        c = dp.ShardedDataParallel(m)
    """,
    "chains": """
        import fairscale, mmcv, torch
        from torch import distributed as dist
        fairscale.nn.wrap(m)  #> fairscale
        fairscale.nn.wrap.auto_wrap.enable_wrap()  #> fairscale
        fairscale.nn.Pipe(m)
        dist.fsdp.wrap.wrap(m)  #> fsdp1
        torch.distributed._composable.fsdp.fully_shard(m)  #> fsdp2
        torch.distributed._composable.fully_shard(m)  #> fsdp1
        mmcv.parallel.MMDistributedDataParallel(m)  #> mmcv
        mmcv.device.npu.NPUDistributedDataParallel(m)  #> mmcv
        torch.nn.parallel.DistributedDataParallel(m)  #> ddp
    """,
    "only through an alias": """
        import torch.distributed as td
        td.fsdp.FullyShardedDataParallel(m)  #> fsdp1
    """,
    "only through a list of modules": """
        from torch.distributed import (
            nn, fsdp)
        fsdp.CPUOffload  #> fsdp1
    """,
    "either import": """
        try:
            from torch.distributed.fsdp import FullyShardedDataParallel as FSDP  #> fsdp1
        except ImportError:
            from fairscale.nn import FullyShardedDataParallel as FSDP  #> fairscale
        except Exception:
            FSDP = None
        def build(m) -> "FSDP":  #> fsdp1 fairscale
            return FSDP(m)  #> fsdp1 fairscale
    """,
    "assignments and subclasses": """
        import functools
        from torch.distributed import fsdp
        Wrapper = fsdp.FullyShardedDataParallel  #> fsdp1
        other, Again = 1, Wrapper  #> fsdp1
        make = functools.partial(Again, device_id=0)  #> fsdp1
        make(m), print(other)  #> fsdp1
        class Mine(Wrapper):  #> fsdp1
            def choose(self):
                self.kind = Mine  #> fsdp1
            def use(self):
                return self.kind(m)  #> fsdp1
        strategy = fsdp.ShardingStrategy.FULL_SHARD  #> fsdp1
        print(strategy)
        x = y; y = x; x.z
    """,
    "shadows": """
        from fairscale.nn import wrap  #> fairscale
        def parameter(wrap):
            return wrap(m)
        def local():
            from textwrap import wrap
            return wrap(text)
        class Holder:
            wrap = 1
            def method(self):
                return wrap(m)  #> fairscale
        [wrap for wrap in wraps], f(wrap=1), thing.wrap(), "wrap"  # wrap
        def late():
            global FSDP
            from fairscale.nn import FullyShardedDataParallel as FSDP  #> fairscale
        def user():
            return f"{FSDP}"  #> fairscale
    """,
    "stars and configs": """
        from torch.distributed.fsdp import *
        FullyShardedDataParallel(m), print(m)  #> fsdp1
        wrapper = dict(type="MMSeparateDistributedDataParallel")  #> mmengine
        target = "torch.distributed.fsdp.FullyShardedDataParallel"  #> fsdp1
    """,
    "methods": """
        from torch.distributed.fsdp import fully_shard  #> fsdp2
        fully_shard(m)  #> fsdp2
        m.set_requires_gradient_sync(False)  #> fsdp2
        m.local_state_dict()
    """,
    "fairscale without its FSDP": """
        from fairscale.nn import checkpoint_wrapper
        from fairscale.optim import OSS
        from fairscale.nn.model_parallel import initialize
        checkpoint_wrapper(m)
    """,
}


def assert_uses(folder, files):
    return assert_finds_what_is_marked(folder, files, "backend", lambda each: each["kind"] == "use")


@pytest.mark.parametrize("case", ONE_FILE)
def test_uses_in_one_file(case, tmp_path):
    assert_uses(tmp_path, {"train.py": ONE_FILE[case]})


def test_names_are_followed_across_files_and_no_other_file_is_parsed(tmp_path):
    files = {
        "src/pkg/__init__.py": "from .parallel.sharded import Mine  #> fairscale",
        "src/pkg/parallel/__init__.py": "from .sharded import *",
        "src/pkg/parallel/sharded.py": """
            from fairscale.nn import FullyShardedDataParallel as FSDP  #> fairscale
            class Mine(FSDP): pass  #> fairscale
        """,
        "src/pkg/models/net.py": "from .. import parallel\nparallel.Mine(m)  #> fairscale",
        "src/pkg/unrelated.py": "print(1)",
        "tools/train.py": "import pkg as p\np.Mine(m)  #> fairscale",
        "tools/namesake.py": "from elsewhere import Mine\nMine(m)",
    }
    report = assert_uses(tmp_path, files)
    assert (report["files"], report["parsed"]) == (7, 5)


def test_each_use_has_its_equivalent(tmp_path):
    code = """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel as FSDP
        from fairscale.nn import enable_wrap
        FSDP.summon_full_params(m)
    """
    write(tmp_path, {"a.py": code})
    found = {each["what"]: each["equivalent"] for each in report_of(tmp_path)["findings"]}
    assert found == {
        "FullyShardedDataParallel": "anyshard.dropin.fsdp1.FullyShardedDataParallel",
        "CPUOffload": "the same with the drop-in; the option offload",
        "enable_wrap": "anyshard.dropin.fairscale.enable_wrap",
        "FullyShardedDataParallel.summon_full_params": "the same with the drop-in; model.gathered(writeback=True)",
    }
