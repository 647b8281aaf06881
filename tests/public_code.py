"""Runs `anyshard verify` on other people's training scripts, unedited, on the simulated GPU.

    python -m tests.public_code FOLDER [JOB ...]

FOLDER has clones of pytorch/examples, karpathy/nanoGPT, meta-llama/llama-cookbook and facebookresearch/dinov3. Their
data is made up here. A script that can resume does that too. docs/downstream.md has the results.
"""

import argparse
import functools
import json
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.downstream.harness import SIMULATED, Job, check
from tests.downstream.preludes import ZEROS_FOR_EMPTY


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
#: Each has its script, the arguments of the first run and of the second, the checkpoint after each, and its data.
JOBS = {
    "nanoGPT": (
        "nanoGPT/train.py",
        (f"{NANOGPT} --max_iters=4", f"{NANOGPT} --max_iters=8 --init_from=resume"),
        ("out/ckpt.pt",) * 2,
        tokens_for_nanogpt,
    ),
    "minGPT": (
        "examples/distributed/minGPT-ddp/mingpt/main.py",
        (f"{MINGPT} trainer_config.max_epochs=1", f"{MINGPT} trainer_config.max_epochs=2"),
        ("gpt_snapshot.pt",) * 2,
        text_for_mingpt,
    ),
    "llama-cookbook": (
        "llama-cookbook/getting-started/finetuning/finetuning.py",
        (LLAMA,),
        ("out/fine-tuned-tiny",),
        model_for_llama_cookbook,
    ),
    "FSDP2": (FSDP2, ("--explicit-prefetching",) * 2, ("checkpoints/*/*/model*",) * 2, lambda folder, clones: None),
    "FSDP2-dcp": (FSDP2, ("--dcp-api",) * 2, ("checkpoints/*/*/model*",) * 2, lambda folder, clones: None),
    "DINOv3": (
        "dinov3/dinov3/train/train.py",
        (f"{DINOV3} optim.epochs=1", f"{DINOV3} optim.epochs=2"),
        ("out/ckpt/1", "out/ckpt/3"),
        pictures_for_dinov3,
    ),
}


def job_named(name, clones):
    script, arguments, checkpoints, prepare = JOBS[name]
    return Job(
        name=name,
        script=clones / script,
        arguments=tuple(each.format(clones=clones) for each in arguments),
        checkpoints=checkpoints,
        prepare=functools.partial(prepare, clones=clones),
        device=SIMULATED,
        stock_prelude=ZEROS_FOR_EMPTY,
        python_path=(clones / "dinov3", clones / "llama-cookbook/src"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    arguments = parser.parse_args()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    work = Path(tempfile.mkdtemp())  # it stays after a failure, with each run's log
    for name in arguments.jobs:
        print(name, json.dumps(check(job_named(name, arguments.clones), work / name)), flush=True)
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
