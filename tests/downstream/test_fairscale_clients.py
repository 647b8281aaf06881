"""fairseq, Lightning 1.9 and transformers 4.28, which all shard with fairscale. It needs CUDA, so that is simulated."""

import random
import sysconfig
from pathlib import Path

import pytest

from downstream.harness import SIMULATED, Job, check

SCRIPTS = Path(__file__).parent / "scripts"
NO_STOCK_RESUME = "Stock saves rank 0's optimizer shard alone, so ours is held to its unbroken run."
MISSING_IN_SIMULATOR = """
import torch
torch.cuda.ByteTensor = lambda *given: torch.ByteTensor(*given).cuda()
torch.cuda.DoubleTensor = lambda *given: torch.DoubleTensor(*given).cuda()
torch.nn.functional.log_softmax = lambda given, dim, dtype=None: given.to(dtype or given.dtype).log_softmax(dim)
torch.nn.functional.softmax = lambda given, dim, dtype=None: given.to(dtype or given.dtype).softmax(dim)
"""


def sentences(folder):
    (folder / "text").mkdir()
    words, draw = [f"w{number}" for number in range(28)], random.Random(0)
    (folder / "text/dict.txt").write_text("".join(f"{word} 1\n" for word in words))
    for split, count in ("train", 24), ("valid", 8):
        (folder / "text" / split).write_text("".join(" ".join(draw.choices(words, k=7)) + "\n" for _ in range(count)))


def fairseq(name, flags, checkpoint="checkpoint_last.pt", note="", **options):
    common = (
        "text --task language_modeling --dataset-impl raw --tokens-per-sample 8 --batch-size 4 --num-workers 0 "
        "--arch transformer_lm --decoder-layers 2 --decoder-embed-dim 16 --decoder-input-dim 16 "
        "--decoder-output-dim 16 --decoder-ffn-embed-dim 32 --decoder-attention-heads 2 "
        "--share-decoder-input-output-embed --optimizer adam --adam-eps 1e-2 --lr 0.02 --clip-norm 0.5 "
        "--required-batch-size-multiple 1 --log-format json --no-epoch-checkpoints "
        f"--distributed-world-size 2 --ddp-backend fully_sharded --min-params-to-wrap 0 {flags}"
    )
    return Job(
        name=name,
        script=Path(sysconfig.get_path("scripts"), "fairseq-train"),
        arguments=(f"{common} --max-epoch 1", f"{common} --max-epoch 2"),
        checkpoints=(f"checkpoints/{checkpoint}",) * 2,
        prepare=sentences,
        ignored=("*._float_tensor",),  # a buffer that it never fills
        whole=f"{common} --max-epoch 2",
        metric=r'"valid_loss": "([\d.]+)"',
        packages=("fairseq",),
        prelude=MISSING_IN_SIMULATOR,
        note=f"A prelude adds two old constructors and a softmax that the simulator lacks. {note}".strip(),
        device=SIMULATED,
        **options,
    )


def lightning(name, kind):
    return Job(
        name=name,
        script=SCRIPTS / "lightning_fit.py",
        arguments=(f"{kind} 1", f"{kind} 2 saved/epoch=0.ckpt"),
        checkpoints=("saved/epoch=0.ckpt", "saved/epoch=1.ckpt"),
        metric=r"validation loss ([\d.]+)",
        packages=("pytorch-lightning",),
        stock_resumes=False,
        whole=f"{kind} 2",
        note=NO_STOCK_RESUME,
        device=SIMULATED,
    )


def transformers(stage):
    common = (
        f"--sharded_ddp {stage} --output_dir saved --per_device_train_batch_size 4 --optim adamw_torch "
        "--learning_rate 0.02 --adam_epsilon 1e-2 --weight_decay 0 --lr_scheduler_type constant --max_grad_norm 0.5 "
        "--evaluation_strategy epoch --save_strategy epoch --disable_tqdm true --report_to none --num_train_epochs"
    )
    return Job(
        name=f"transformers, `--sharded_ddp {stage}`",
        script=SCRIPTS / "transformers_train.py",
        arguments=(f"{common} 1", f"{common} 2 --resume_from_checkpoint saved/checkpoint-3"),
        checkpoints=("saved/checkpoint-3/pytorch_model.bin", "saved/checkpoint-6/pytorch_model.bin"),
        metric=r"'eval_loss': ([\d.]+)",
        packages=("transformers",),
        stock_resumes=False,
        whole=f"{common} 2",
        note=NO_STOCK_RESUME,
        device=SIMULATED,
    )


JOBS = {
    "fairseq": fairseq("fairseq-train", ""),
    "fairseq_fp16": fairseq("fairseq-train, `--fp16`", "--fp16 --fp16-init-scale 8", tolerance=1e-3),
    "fairseq_sharded_state": fairseq(
        "fairseq-train, `--use-sharded-state --checkpoint-activations`",
        "--use-sharded-state --checkpoint-activations",
        "checkpoint_last-shard0.pt",
        note="Stock fails to load its shards with fairscale 0.4.13, so ours is held to its unbroken run.",
        stock_resumes=False,
    ),
    "lightning": lightning('Lightning, `strategy="fsdp"`', "root"),
    "lightning_layers": lightning("Lightning, with `configure_sharded_model`", "layers"),
    "transformers_2": transformers("zero_dp_2"),
    "transformers_3": transformers("zero_dp_3"),
}


@pytest.mark.parametrize("name", JOBS)
def test_it_trains_and_resumes_as_the_stock_run_does(name, tmp_path):
    check(JOBS[name], tmp_path)
