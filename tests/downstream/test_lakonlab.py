"""LakonLab's distillation of FLUX, from its own configs: a frozen teacher, a student with LoRA, and its average."""

import json
import pickle

import pytest
import torch

from downstream.clones import clone_of
from downstream.harness import SIMULATED, Job, check

PRELUDE = """
import unittest.mock
with unittest.mock.patch("torch.cuda.is_available", lambda: False):
    import bitsandbytes  # which would load CUDA kernels. No run uses it
"""
#: It saves on all ranks, and loads whole optimizer state, only where it finds FSDP1.
FSDP2_CHECKPOINTS = """
from lakonlab.parallel import FSDP2Wrapper
from lakonlab.runner import dynamic_iter_based_runner as running, hooks

def load_whole(model, optimizers, optim_state_dict, options, load=running.set_optimizer_state_dict):
    optimizers.param_groups[0]["initial_lr"] = 0  # torch loads only the keys that are there
    load(model, optimizers, optim_state_dict, options=type(options)(full_state_dict=True))

hooks.checkpoint.FSDPWrapper, running.set_optimizer_state_dict = FSDP2Wrapper, load_whole
"""
SIZES = {
    "in_channels": 12,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 8,
    "num_attention_heads": 2,
    "joint_attention_dim": 6,
    "pooled_projection_dim": 6,
    "guidance_embeds": True,
    "axes_dims_rope": (2, 2, 4),
}
FLUX = {**SIZES, "pretrained": "flux.pth", "torch_dtype": "float32"}
BLOCKS = [f"diffusers.models.transformers.transformer_flux.Flux{kind}TransformerBlock" for kind in ("", "Single")]
SHARDING = {"wrap_frozen_modules": True, "fsdp_modules": BLOCKS, "exclude_keys": ["vae"], "param_dtype": "float32"}
FSDP1 = {**SHARDING, "buffer_dtype": "float32"}
TIES = ["teacher->diffusion", "teacher->diffusion_ema"]
PROMPTS = {
    "_delete_": True,
    "type": "ImagePrompt",
    "data_root": ".",
    "cache_dir": "prompts",
    "cache_datalist_path": "prompts.json",
}


def config(wrapper, arguments, is_tied):
    return {
        "_base_": str(clone_of("Lakonik/LakonLab") / "configs/piflux/gmflux_k8_piid_4step_32gpus.py"),
        "module_wrapper": wrapper,
        "fsdp_kwargs": arguments,
        # Under its FSDP2Wrapper, its logger reduces a tensor of the CPU.
        "dist_params": {"backend": "cpu:gloo,cuda:nccl" if wrapper == "fsdp2" else "nccl"},
        "model": {
            "vae": {"_delete_": True, "type": "RGBColorEncoder"},
            "diffusion": {
                "denoising": {
                    **FLUX,
                    "num_gaussians": 2,
                    "logstd_inner_dim": 8,
                    "lora_rank": 2,
                    "freeze_exclude_autocast_dtype": "float32",
                }
            },
            "teacher": {"denoising": FLUX},
            "tie_teacher": is_tied,
            "tie_ema": is_tied,
        },
        "train_cfg": {
            "grad_accum_batch_size": 1,
            "diffusion_grad_clip": 0.5,
            "diffusion_grad_clip_begin_iter": 0,
            "num_intermediate_states": 1,
            "nfe": 2,
            "total_substeps": 8,  # with fewer, some steps leave a layer unused, which its DDP refuses
        },
        "test_cfg": {"nfe": 1, "total_substeps": 2},
        # With a small eps, Adam would hide a wrong scale of the gradients, and blow their rounding up.
        "optimizer": {"diffusion": {"type": "AdamW", "lr": 0.05, "eps": 0.01}},
        "lr_config": {"warmup": None},
        "data": {
            "train": PROMPTS,
            "val": {**PROMPTS, "test_mode": True, "end_ind": 2},
            "train_dataloader": {"samples_per_gpu": 2},
            "workers_per_gpu": 0,
            "persistent_workers": False,
            "prefetch_factor": None,
        },
        "runner": {"ckpt_fp16": False, "ckpt_fp16_ema": False},
        "checkpoint_config": {"interval": 2},
        # With FSDP1, only at a run's end: torch's leaves the average's root gathered, and misses later updates.
        "evaluation": [
            {
                "type": "GenerativeEvalHook",
                "data": "val",
                "interval": 2 if wrapper == "fsdp" else 1,
                "metrics": [{"type": "ColorStats"}],
                "save_best_ckpt": False,
            }
        ],
        "custom_hooks": [
            {
                "type": "ExponentialMovingAverageHook",
                "module_keys": "diffusion_ema",
                "interval": 1,
                "interp_cfg": {"momentum": 0.5},
                "priority": "VERY_HIGH",
            }
        ],
        "log_config": {"interval": 1, "hooks": [{"type": "TextLoggerHook"}]},
        "resume_from": "checkpoints/saved/latest.pth",
    }


def prompts_and_flux(folder):
    import zstandard
    from diffusers import FluxTransformer2DModel

    torch.manual_seed(0)
    torch.save(FluxTransformer2DModel(**SIZES).state_dict(), folder / "flux.pth")
    (folder / "prompts").mkdir()
    (folder / "prompts.json").write_text(json.dumps([str(number) for number in range(32)]))
    for number in range(32):
        embeddings = {"encoder_hidden_states": torch.randn(3, 6), "pooled_projections": torch.randn(6)}
        record = {"prompt": "noise", "prompt_embed_kwargs": embeddings, "latents": torch.randn(3, 4, 4)}
        (folder / f"prompts/{number}.zst").write_bytes(zstandard.compress(pickle.dumps(record)))


def job(name, wrapper, arguments, is_tied, note="", **rest):
    def prepare(folder):
        prompts_and_flux(folder)
        settings = config(wrapper, arguments, is_tied)
        (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))

    clone = clone_of("Lakonik/LakonLab")
    # No --diff_seed: torch's FSDPs would start from a piece of each rank's own weights, and we from rank 0's.
    flags = "config.py --launcher pytorch --work-dir saved --cfg-options total_iters={}"
    return Job(
        name=f"LakonLab, {name}",
        script=clone / "tools/train.py",
        arguments=(flags.format(2), flags.format(4)),
        checkpoints=("checkpoints/saved/iter_2.pth", "checkpoints/saved/iter_4.pth"),
        prepare=prepare,
        metric=r"val_contrast: ([\d.]+)",
        packages=("mmcv",),
        device=SIMULATED,
        prelude=f"{PRELUDE}sys.path.append({str(clone)!r})",
        note=f"Commit 84566d5, in fp32. {note}".strip(),
        **rest,
    )


JOBS = {
    "ddp": lambda: job("DDP", "ddp", {}, is_tied=True),
    "fsdp1": lambda: job("`FSDPWrapper`", "fsdp", {**FSDP1, "tie_key_mappings": TIES}, is_tied=True),
    "fsdp2": lambda: job(
        "`FSDP2Wrapper`",
        "fsdp2",
        SHARDING,
        is_tied=False,
        stock_prelude=FSDP2_CHECKPOINTS,
        note="The stock run needs a shim to save and resume, and ours does not.",
    ),
}


@pytest.mark.parametrize("wrapper", JOBS)
def test_it_trains_and_resumes_as_the_stock_run_does(wrapper, tmp_path):
    check(JOBS[wrapper](), tmp_path)
