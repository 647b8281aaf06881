"""CoreNet's FSDP trainer, on its smallest ViT."""

import socket
from pathlib import Path

from downstream.clones import clone_of, draw_pictures
from downstream.harness import SIMULATED, Job, check

KINDS = ("parameter", "gradient-reduction", "buffer")
FLAGS = (
    "--train-eval-pipeline.name fsdp_train_eval_pipeline --fsdp.sharding-strategy full_shard "
    f"{' '.join(f'--fsdp.{kind}-datatype float32' for kind in KINDS)} "
    "--model.classification.name vit --common.config-file config.yaml --model.activation.name gelu "
    "--model.classification.n-classes 2 --model.activation-checkpointing "
    "--model.normalization.momentum 0 "  # a checkpoint has only rank 0's statistics of a batch norm
    "--dataset.category classification --dataset.name imagenet --dataset.root-train pictures "
    "--dataset.root-val pictures --dataset.workers 0 --dataset.train-batch-size0 4 --dataset.val-batch-size0 4 "
    "--sampler.name batch_sampler --sampler.bs.crop-size-width 32 --sampler.bs.crop-size-height 32 "
    "--loss.category classification --loss.classification.name cross_entropy "
    "--optim.name sgd --optim.sgd.momentum 0.9 --optim.weight-decay 0.01 "
    "--scheduler.name fixed --scheduler.fixed.lr 0.05 --common.grad-clip 0.5 --common.auto-resume "
    "--stats.train loss --stats.val loss --stats.checkpoint-metric loss "
    "--ddp.backend nccl --ddp.dist-url tcp://127.0.0.1:{port} --scheduler.max-epochs {epochs}"
)
#: The flag lacks that mode, and the data set insists on that crop, which here is the whole picture.
CONFIG = """
model: {classification: {vit: {mode: test}}}
image_augmentation:
  random_resized_crop: {enable: true, scale: [1.0, 1.0], aspect_ratio: [1.0, 1.0]}
  resize: {enable: true, size: 32}
  center_crop: {enable: true, size: 32}
"""


def pictures(folder):
    (folder / "config.yaml").write_text(CONFIG)
    draw_pictures(folder / f"pictures/{number % 2}/{number}.png" for number in range(16))


def job():
    with socket.create_server(("127.0.0.1", 0)) as free:
        first, second = (FLAGS.format(port=free.getsockname()[1], epochs=count) for count in (1, 2))
    return Job(
        name="CoreNet",
        script=Path(__file__).parent / "scripts/corenet_train.py",
        arguments=(first, second),
        checkpoints=("results/run_1/checkpoint_last.pt",) * 2,
        prepare=pictures,
        metric=r"Validation summary for epoch \d+\s+loss=([\d.]+)",
        device=SIMULATED,
        prelude=f"sys.path.append({str(clone_of('apple/corenet'))!r})",  # in PYTHONPATH, its tests would hide ours
        spawns=True,
        stock_resumes=False,
        whole=second,
        note="Commit 1aa3acd, with dropout off and torchaudio and torchtext stubbed. Stock cannot load its own "
        "checkpoint, so ours is held to its unbroken run.",
    )


def test_it_trains_and_resumes_as_the_stock_run_does(tmp_path):
    check(job(), tmp_path)
