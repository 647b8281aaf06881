"""DINOv2's trainer. Its stock run needs FSDP1's private names of torch 2.0."""

import json

import numpy as np

from downstream.clones import clone_of, draw_pictures
from downstream.harness import SIMULATED, Job, check

PRELUDE = """
import functools, torch, xformers.ops

def attend(*given, attn_bias=None):  # xformers has only CUDA kernels for this
    query, key, value = (each.transpose(1, 2) for each in given)
    scores = query @ key.transpose(2, 3) / query.shape[-1] ** 0.5
    if attn_bias is not None:
        scores = scores + attn_bias.materialize(scores.shape[2:]).to(scores)
    return (scores.softmax(-1) @ value).transpose(1, 2)

xformers.ops.memory_efficient_attention = attend
from dinov2.models import vision_transformer as vit
block = functools.partial(vit.Block, attn_class=vit.MemEffAttention)
vit.vit_tiny = functools.partial(vit.DinoVisionTransformer, embed_dim=16, depth=2, num_heads=2, block_fn=block)
"""
FP32 = {"mixed_precision": {"param_dtype": "fp32", "reduce_dtype": "fp32"}}
PARTS = {"backbone": FP32, "dino_head": FP32}
CONFIG = {
    "compute_precision": {"grad_scaler": False, "student": PARTS, "teacher": PARTS},
    "dino": {"head_n_prototypes": 32, "head_bottleneck_dim": 8, "head_hidden_dim": 16},
    "student": {"arch": "vit_tiny", "patch_size": 8, "drop_path_rate": 0, "block_chunks": 2, "layerscale": 0.1},
    "teacher": {"momentum_teacher": 0.5, "warmup_teacher_temp_epochs": 1},
    "crops": {"global_crops_size": 32, "local_crops_size": 16, "local_crops_number": 2},
    "optim": {"base_lr": 0.02, "warmup_epochs": 0, "freeze_last_layer_epochs": 0},
    "evaluation": {"eval_period_iterations": 3},
    "train": {
        "dataset_path": "ImageNet:split=VAL:root=.:extra=.",
        "batch_size_per_gpu": 4,
        "num_workers": 0,
        "OFFICIAL_EPOCH_LENGTH": 3,
    },
}


def pictures(folder):
    (folder / "config.yaml").write_text(json.dumps(CONFIG))
    draw_pictures(folder / f"val/n0/ILSVRC2012_val_{number:08d}.JPEG" for number in range(16))
    fields = [("actual_index", "<u4"), ("class_index", "<u4"), ("class_id", "U2")]
    entries = [(number % 16, 0, "n0") for number in range(50_000)]  # it insists on the real count
    np.save(folder / "entries-VAL.npy", np.array(entries, fields))


def job():
    clone = clone_of("facebookresearch/dinov2")
    return Job(
        name="DINOv2",
        script=clone / "dinov2/train/train.py",
        arguments=tuple(f"--config-file config.yaml --output-dir saved optim.epochs={count}" for count in (1, 2)),
        checkpoints=tuple(f"saved/eval/training_{last}/teacher_checkpoint.pth" for last in (2, 5)),
        prepare=pictures,
        device=SIMULATED,
        prelude=PRELUDE,
        python_path=(clone,),
        packages=("xformers",),
        stock_resumes_ours=False,
        resumes_stock=False,
        note="Commit b8931f7, in fp32. A prelude adds a tiny ViT, and plain attention for xformers' CUDA kernel. The "
        "figures are the teacher's.",
    )


def test_it_trains_and_resumes_as_the_stock_run_does(tmp_path):
    check(job(), tmp_path)
