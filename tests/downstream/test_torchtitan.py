"""torchtitan's debug models, with `fully_shard`, with `replicate`, and with tensor and expert parallelism."""

import importlib.util
import json
from pathlib import Path

import pytest

from downstream.harness import SIMULATED, Job, check
from downstream.preludes import PLAIN_DRAWS

FLAGS = (
    "--model.name llama3 --model.flavor debugmodel --model.hf_assets_path tokenizer --debug.seed 0 "
    "--training.dataset c4_test --training.dataset_path corpus --training.seq_len 8 --training.local_batch_size 2 "
    "--training.global_batch_size 8 --training.mixed_precision_param float32 --training.max_norm 0.5 "
    "--optimizer.implementation foreach --optimizer.lr 0.01 --optimizer.eps 1e-3 --lr_scheduler.warmup_steps 0 "
    "--lr_scheduler.decay_ratio 0 --checkpoint.enable --checkpoint.no_last_save_model_only "
    "--validation.enable --validation.dataset c4_test --validation.dataset_path corpus --validation.freq 1 "
    "--validation.steps 1 --validation.seq_len 8 --validation.local_batch_size 2 --metrics.disable_color_printing"
)
MODES = {
    "fully_shard": "--parallelism.data_parallel_shard_degree 2",
    "replicate": "--parallelism.data_parallel_shard_degree 1 --parallelism.data_parallel_replicate_degree 2",
    "tensor": "--parallelism.data_parallel_shard_degree 2 --parallelism.tensor_parallel_degree 2",
    "experts": "--parallelism.data_parallel_shard_degree 4 --parallelism.expert_parallel_degree 2 "
    "--model.name deepseek_v3 --validation.no_enable",
}
#: The simulated GPU runs no Triton kernel.
WITHOUT_TRITON = """
import functools, torchtitan.models.moe.utils as moe
moe.generate_permute_indices = functools.partial(moe.generate_permute_indices, use_cpu=True)
"""
NOTES = {
    "tensor": "Its debug Llama 3, on 2 by 2 ranks.",
    "experts": "Its debug DeepSeek V3, on 2 by 2 ranks. All runs use its own stand-in for a Triton kernel.",
}


def text_and_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    for name in "corpus", "tokenizer":
        (folder / name).mkdir()
    lines = [" ".join(str((start + number) ** 2 % 61) for number in range(20)) for start in range(64)]
    (folder / "corpus/train.json").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(61)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))


def job(mode):
    opening, first, second = (f"{FLAGS} {MODES[mode]} --training.steps {count}" for count in (1, 3, 5))
    return Job(
        name=f"torchtitan, {mode}" if mode in NOTES else f"torchtitan, `{mode}`",
        script=Path(importlib.util.find_spec("torchtitan").origin).with_name("train.py"),
        opening=opening,
        arguments=(first, second),
        checkpoints=("outputs/checkpoint/step-3", "outputs/checkpoint/step-5"),
        prepare=text_and_tokenizer,
        metric=None if mode == "experts" else r"validate step: +\d+ +loss: +([\d.]+)",  # that model has no validator
        packages=("torchtitan",),
        device=SIMULATED,
        ranks=4 if mode in NOTES else 2,
        prelude="os.environ['HF_DATASETS_CACHE'] = 'cache'" + WITHOUT_TRITON * (mode == "experts"),
        stock_prelude=PLAIN_DRAWS,
        note=NOTES.get(mode, "Its debug Llama, in fp32.") + " All runs start from one stock step.",
    )


@pytest.mark.parametrize("mode", MODES)
def test_it_trains_and_resumes_as_the_stock_run_does(mode, tmp_path):
    check(job(mode), tmp_path)
