"""timm's train.py, on one of its test networks, which has batch norms."""

from downstream.clones import clone_of, draw_pictures
from downstream.harness import SIMULATED, Job, check

FLAGS = (
    "--data-dir pictures --model test_byobnet --num-classes 2 --img-size 32 --batch-size 8 --workers 1 "
    "--opt sgd --lr 0.01 --sched step --warmup-epochs 0 --grad-accum-steps 2 --clip-grad 0.5 --mixup 0.2 "
    "--model-ema --model-ema-decay 0.5 --output saved --experiment run"
)


def pictures(folder):
    splits = ("train", "validation")
    draw_pictures(folder / f"pictures/{split}/{number % 2}/{number}.png" for split in splits for number in range(64))


def job():
    clone = clone_of("huggingface/pytorch-image-models")
    return Job(
        name="timm",
        script=clone / "train.py",
        arguments=(f"{FLAGS} --epochs 1", f"{FLAGS} --epochs 2 --resume saved/run/last.pth.tar"),
        checkpoints=("saved/run/last.pth.tar",) * 2,
        prepare=pictures,
        metric=r"Test \(EMA\).*Loss: +[\d.]+ \( *([\d.]+)\)",
        device=SIMULATED,
        note="Commit aa4b585, with its moving average.",
    )


def test_it_trains_and_resumes_as_the_stock_run_does(tmp_path):
    check(job(), tmp_path)
