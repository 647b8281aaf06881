"""Runs other people's training scripts, unedited, by themselves and under `anyshard run`, on the simulated GPU.

    python -m tests.public_code FOLDER [JOB ...]

FOLDER has clones of pytorch/examples, karpathy/nanoGPT, meta-llama/llama-cookbook and facebookresearch/dinov3. Their
data is made up here. A script that can resume runs twice. docs/which-way-in.md has the results.
"""

import argparse
import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from anyshard.formats.detect import Hints, open_checkpoint
from tests.downstream.preludes import PLAIN_DRAWS, SEEDED_DATA, ZEROS_FOR_EMPTY

ROOT, BACKENDS = Path(__file__).parent.parent, ["fairscale", "fsdp1", "fsdp2"]
SEEDED = f"""
import runpy, sys
{PLAIN_DRAWS}{ZEROS_FOR_EMPTY}{SEEDED_DATA}
torch.manual_seed(0)
sys.argv.pop(0)
{{}}
"""
STOCK = """
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
runpy.run_path(sys.argv[0], run_name="__main__")
os._exit(0)  # torch's gloo, under the simulated NCCL, may abort while Python shuts down
"""
OURS = "sys.argv[:0] = ['anyshard', 'run', '--backend', '{}']; runpy.run_module('anyshard', run_name='__main__')"


@dataclasses.dataclass
class Job:
    script: str
    #: Of the first run and of the second, and the newest checkpoint after each.
    arguments: tuple
    checkpoints: tuple
    prepare: object = lambda folder, clones: None
    #: FSDP2 draws initial weights shard by shard, so only runs from one checkpoint can be compared.
    has_same_start: bool = True


def tokens_for_nanogpt(folder, clones):
    (data := folder / "data/made_up").mkdir(parents=True)
    shutil.copy(clones / "nanoGPT/configurator.py", folder)
    for split in "train", "val":
        (np.arange(5000) ** 2 % 61).astype(np.uint16).tofile(data / f"{split}.bin")
    (data / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 61}))


def text_for_mingpt(folder, clones):
    (folder / "text.txt").write_text("".join(chr(97 + number**2 % 23) for number in range(120)))


def pictures_for_dinov3(folder, clones):
    from PIL import Image

    (pictures := folder / "coco/train2014/train2014").mkdir(parents=True)
    (captions := folder / "coco/annotations_trainval2014/annotations").mkdir(parents=True)
    for index in range(32):
        Image.fromarray(np.random.default_rng(index).integers(0, 255, (48, 48, 3), np.uint8)).save(
            pictures / f"{index}.jpg"
        )
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(32)]
    annotations = [{"image_id": index, "caption": "noise"} for index in range(32)]
    (captions / "captions_train2014.json").write_text(json.dumps({"images": images, "annotations": annotations}))


def model_for_llama_cookbook(folder, clones):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(384, **sizes)).save_pretrained(folder / "tiny")
    transformers.ByT5Tokenizer().save_pretrained(folder / "tiny")
    examples = [{"instruction": f"Square {number}.", "output": str(number**2)} for number in range(40)]
    (folder / "examples.json").write_text(json.dumps(examples))


LLAMA = (
    "--enable_fsdp --low_cpu_fsdp --model_name=tiny --dataset=alpaca_dataset --data_path=examples.json --num_epochs=1 "
    "--batching_strategy=padding --num_workers_dataloader=0 --mixed_precision=False --gradient_clipping --lr=1e-3 "
    "--save_optimizer --dist_checkpoint_root_folder=out"
)
NANOGPT = (
    "--dataset=made_up --n_layer=3 --n_head=2 --n_embd=16 --block_size=8 --batch_size=4 --dtype=float32 "
    "--gradient_accumulation_steps=4 --eval_interval=4 --eval_iters=2 --warmup_iters=1 --compile=False"
)
MINGPT = (
    "data_config.path=text.txt data_config.block_size=8 data_config.truncate=1.0 gpt_config.n_layer=3 "
    "gpt_config.n_head=2 gpt_config.n_embd=16 trainer_config.batch_size=16 trainer_config.data_loader_workers=0 "
    "trainer_config.save_every=1 trainer_config.use_amp=False"
)
DINOV3 = (
    "--config-file {clones}/dinov3/dinov3/configs/ssl_default_config.yaml --output-dir out student.arch=vit_small "
    "student.ffn_ratio=0.25 train.dataset_path=CocoCaptions:split=TRAIN:root=coco train.batch_size_per_gpu=2 "
    "train.num_workers=0 train.compile=false train.checkpointing=true train.OFFICIAL_EPOCH_LENGTH=2 "
    "compute_precision.param_dtype=fp32 student.pos_embed_rope_dtype=fp32 crops.global_crops_size=32 "
    "crops.local_crops_size=16 crops.local_crops_number=2 optim.warmup_epochs=0 optim.freeze_last_layer_epochs=0 "
    "teacher.warmup_teacher_temp_epochs=0 checkpointing.period=2 evaluation.eval_period_iterations=2 "
    + " ".join(f"{head}.head_{size}=32" for head in ("dino", "ibot") for size in ("n_prototypes", "hidden_dim"))
)
FSDP2 = "examples/distributed/FSDP2/example.py"
JOBS = {
    "nanoGPT": Job(
        "nanoGPT/train.py",
        (f"{NANOGPT} --max_iters=4", f"{NANOGPT} --max_iters=8 --init_from=resume"),
        ("out/ckpt.pt",) * 2,
        tokens_for_nanogpt,
    ),
    "minGPT": Job(
        "examples/distributed/minGPT-ddp/mingpt/main.py",
        (f"{MINGPT} trainer_config.max_epochs=1", f"{MINGPT} trainer_config.max_epochs=2"),
        ("gpt_snapshot.pt",) * 2,
        text_for_mingpt,
    ),
    "llama-cookbook": Job(
        "llama-cookbook/getting-started/finetuning/finetuning.py",
        (LLAMA,),
        ("out/fine-tuned-tiny",),
        model_for_llama_cookbook,
    ),
    "FSDP2": Job(FSDP2, ("--explicit-prefetching",) * 2, ("checkpoints/*/*/model*",) * 2, has_same_start=False),
    "FSDP2-dcp": Job(FSDP2, ("--dcp-api",) * 2, ("checkpoints/*/*/model*",) * 2, has_same_start=False),
    "DINOv3": Job(
        "dinov3/dinov3/train/train.py",
        (f"{DINOV3} optim.epochs=1", f"{DINOV3} optim.epochs=2"),
        ("out/ckpt/1", "out/ckpt/3"),
        pictures_for_dinov3,
        has_same_start=False,
    ),
}


def run(job, clones, start, folder, number, backend):
    """In a copy of the folder `start`. Returns the weights that it has saved."""
    shutil.copytree(start, folder)
    program = SEEDED.format(OURS.format(backend) if backend else STOCK)
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--no-python", sys.executable]
    command = [*launch, "-c", program, str(clones / job.script), *job.arguments[number].format(clones=clones).split()]
    path = os.pathsep.join(
        [str(ROOT), str(clones / "dinov3"), str(clones / "llama-cookbook/src"), os.environ.get("PYTHONPATH", "")]
    )
    result = subprocess.run(
        [sys.executable, "-m", "tests.simulator", "--gpus", "2", *command],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    (folder / "log").write_text(result.stdout)
    if result.returncode or (backend and f" on {backend}: " not in result.stdout):
        sys.exit(f"{result.stdout[-6000:]}\nThe run in {folder} failed.")
    tensors = open_checkpoint(max(folder.glob(job.checkpoints[number])), Hints(weights_only=True)).tensors
    return {name: tensor.whole().double() for name, tensor in tensors.items()}


def distance(first, second):
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def compare(job, clones, work):
    (work / "data").mkdir(parents=True)
    job.prepare(work / "data", clones)

    def go(start, name, number, backend=None):
        return run(job, clones, work / start, work / name, number, backend)

    first = go("data", "stock", 0)
    for backend in BACKENDS if job.has_same_start else BACKENDS[:1]:
        ours = go("data", backend, 0, backend)
        if job.has_same_start:
            yield f"{backend} from the start", distance(ours, first)
    if len(job.arguments) > 1:
        second = go("stock", "stock resumed", 1)
        yield "The second stock run moves the weights by", distance(first, second)
        for backend in BACKENDS:
            yield f"{backend} resumes the stock run", distance(go("stock", f"{backend} resumed", 1, backend), second)
        back, on = go(BACKENDS[0], "back", 1), go(BACKENDS[0], "on", 1, BACKENDS[1])
        yield "The stock script resumes ours", distance(back, on)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    arguments = parser.parse_args()
    work = Path(tempfile.mkdtemp())  # it stays after a failure, with each run's log
    for name in arguments.jobs:
        for label, difference in compare(JOBS[name], arguments.clones, work / name):
            print(f"{name}: {label}: {difference:.1e}", flush=True)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
