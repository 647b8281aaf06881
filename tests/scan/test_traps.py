import textwrap

import pytest

from scan.scanning import FAIRSCALE, FSDP1, FSDP2, assert_finds_what_is_marked

PLAIN_TOOLS = """
    from torch.nn.utils import clip_grad_norm_ as clip
    scaler = torch.cuda.amp.GradScaler()  #> plain-scaler
    off = torch.amp.GradScaler("cuda", enabled=False)
    def step():
        clip(model.parameters(), 1.0)  #> plain-clipping
    def step_either_way():
        if sharded:
            model.clip_grad_norm_(1.0)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
"""
SAVES = """
    def guarded():
        if dist.get_rank() == 0 and step % 10 == 0:
            torch.save(model.state_dict(), path)  #> rank-0-save
            torch.save(scheduler.state_dict(), path)
            tokenizer.save_pretrained(path)
    def early_return(self):
        if not is_main_process():
            return
        self.model.save_pretrained(path)  #> rank-0-save
        self.model.save_pretrained(path, state_dict=whole)
    @master_only
    def decorated():
        return net.state_dict()  #> rank-0-save
    def other_branch():
        if int(os.environ["RANK"]) > 0:
            pass
        else:
            torch.distributed.checkpoint.save(state)  #> rank-0-save
    def one_shard_of_the_optimizer():
        state = {"optimizer": optimizer.state_dict()}  #> rank-0-save
        if rank == 0:
            torch.save(state, path)
    def all_ranks_call():
        if rank == 0:
            torch.save(model.state_dict(), path)
        else:
            model.state_dict()
    def every_rank_saves():
        if is_sharded or rank == 0:
            torch.save(optimizer.state_dict(), f"{rank}.pt")
"""
GATHER_THEN_SAVE = """
    state = model.state_dict()  #> rank-0-save
    if rank == 0:
        torch.save(state, path)
"""
GROUPS = """
    early = [p for n, p in model.named_parameters() if "bias" in n]
    model = FSDP(model)
    late = [p for n, p in model.named_parameters() if "bias" in n]  #> flat-names
    groups = [{"params": late, "weight_decay": 0}]
"""


def unmarked(code):
    return code.replace("#>", "#")


CASES = {
    "plain tools on fairscale": (FAIRSCALE, PLAIN_TOOLS),
    "plain tools on FSDP1": (FSDP1, PLAIN_TOOLS),
    "plain tools on FSDP2": (FSDP2, unmarked(PLAIN_TOOLS)),
    "plain tools on DDP": ("from mmcv.parallel import MMDistributedDataParallel as FSDP\n", unmarked(PLAIN_TOOLS)),
    "saves on fairscale": (FAIRSCALE, SAVES),
    "saves on FSDP2": (FSDP2, SAVES),
    "saves after a rewrite": (FAIRSCALE.replace("fairscale.nn", "anyshard.dropin.fairscale"), SAVES),
    "global parameters": (
        "from anyshard import ShardedModel\n",
        """
        model = ShardedModel(model)
        if rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], path)
            model.save_pretrained(path)  #> rank-0-save
        """,
    ),
    "local parameters": ('import anyshard\nmodel = anyshard.ShardedModel(model, parameters="local")\n', SAVES),
    "FSDP1 gathers its state": (FSDP1, unmarked(GATHER_THEN_SAVE)),
    "FSDP2 does not": (FSDP2, GATHER_THEN_SAVE),
    "groups of flat parameters": (FSDP1, GROUPS),
    "groups of original ones": (FSDP1, unmarked(GROUPS).replace("(model)", "(model, use_orig_params=True)")),
    "private names": (
        FSDP1,
        """
        from torch.distributed.fsdp.flat_param import FlatParameter  #> removed-name
        from torch.distributed.fsdp._flat_param import FlatParamHandle
        from torch.distributed.fsdp._runtime_utils import _reshard  #> removed-name
        _reshard(model, model._handles, [True])  #> removed-name
        FlatParameter, model._handle
        torch.distributed._composable.fsdp._fsdp_state.FSDPState  #> removed-name
        class Hooks:
            def __init__(self):
                self._streams = []
                self._streams.clear()
        """,
    ),
    "local state": (
        FSDP1,
        """
        from torch.distributed.fsdp import StateDictType as Kind
        FSDP.state_dict_type(model, Kind.LOCAL_STATE_DICT)  #> local-state-dict
        Kind["LOCAL_STATE_DICT"]  #> local-state-dict
        Kind.SHARDED_STATE_DICT
        """,
    ),
    "fairscale's defaults": (
        FAIRSCALE,
        """
        FSDP(m, mixed_precision=True)  #> default
        config = {"mixed_precision": args.fp16}  #> default
        FSDP(m, mixed_precision=False), FSDP(m, mixed_precision=True, **more), other(mixed_precision=True)
        FSDP(m, mixed_precision=True, compute_dtype=a, buffer_dtype=b, fp32_reduce_scatter=True)
        FSDP(m, force_input_to_fp32=True)  #> no-equivalent
        FSDP(m, force_input_to_fp32=False)
        """,
    ),
    "torch's defaults": (
        FSDP2,
        """
        from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
        MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=True)  #> default
        MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)  #> default
        MixedPrecisionPolicy(param_dtype=torch.float32)
        FSDP(m, ignored_params=mine)
        FSDP(m, dp_mesh_dims=mine)  #> no-equivalent
        """,
    ),
}


def assert_traps(folder, files):
    assert_finds_what_is_marked(folder, files, "kind", lambda each: each["kind"] != "use")


@pytest.mark.parametrize("case", CASES)
def test_traps_in_one_file(case, tmp_path):
    header, code = CASES[case]
    assert_traps(tmp_path, {"train.py": f"import torch\n{header}FSDP(m)\n{textwrap.dedent(code)}"})


def test_traps_are_found_one_call_from_the_wrap(tmp_path):
    clips = "torch.nn.utils.clip_grad_norm_(model.parameters(), 1)"
    files = {
        "setup.py": f"{FSDP1}def shard(model):\n    return FSDP(model)",
        "train.py": f"""
            import engine, plugins, torch
            from setup import shard
            engine.step(shard(model), plugins.Sharded())
            {clips}  #> plain-clipping
        """,
        "engine.py": f"""
            import torch
            def step(model):
                {clips}  #> plain-clipping
            def step_on_ddp(model):
                {clips}
        """,
        "plugins.py": f"""
            import torch
            class Plain:
                def clip(self):
                    {clips}
            class Sharded(Plain):
                def clip(self):
                    raise NotImplementedError
        """,
        "strategy.py": f"{FSDP1}class Strategy:\n    def set_up(self):\n        return FSDP(self.model)",
        "switch.py": "import plugins, strategy\nchoice = strategy.Strategy() if sharded else plugins.Plain()",
        "train_on_ddp.py": f"import torch\n{clips}",
    }
    assert_traps(tmp_path, files)
