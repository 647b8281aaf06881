"""Released mmcls, unmodified, through `train_model` and through its own training script."""

import json
import subprocess
import sys
from pathlib import Path

import mmcls.apis
import mmcv
import numpy
import pytest
import torch
from mmcls.datasets import build_dataset
from mmcls.models import build_classifier
from mmcv_jobs import assert_same_checkpoints, installed, read, saved_in, wrap

from parity import BACKENDS
from ranks import device, run_on_ranks

HEAD = {"num_classes": 5, "loss": {"type": "CrossEntropyLoss"}}
MODELS = {
    "vit": {
        "backbone": {
            "type": "VisionTransformer",
            "arch": {"embed_dims": 12, "num_layers": 3, "num_heads": 2, "feedforward_channels": 17},
            **{"img_size": 16, "patch_size": 4},
        },
        "head": {"type": "VisionTransformerClsHead", "in_channels": 12, **HEAD},
    },
    "resnet": {
        "backbone": {
            **{"type": "ResNet", "depth": 18, "stem_channels": 3, "base_channels": 3, "frozen_stages": 1},
            **{"num_stages": 2, "strides": (1, 2), "dilations": (1, 1), "out_indices": (1,)},
        },
        "neck": {"type": "GlobalAveragePooling"},
        "head": {"type": "LinearClsHead", "in_channels": 6, **HEAD},
    },
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), numpy.random.default_rng(0)
    for index in range(20):
        pixels = random.integers(0, 100, (16, 16, 3)) + 30 * (index % 5)
        mmcv.imwrite(pixels.astype("uint8"), str(folder / f"class{index % 5}" / f"{index}.png"))
    return folder


def config_for(name, images, folder, epochs):
    def data(keys):
        steps = [
            {"type": "LoadImageFromFile"},
            {"type": "Normalize", "mean": [110.0] * 3, "std": [50.0] * 3},
            {"type": "ImageToTensor", "keys": ["img"]},
            {"type": "Collect", "keys": keys},
        ]
        return {"type": "CustomDataset", "data_prefix": str(images), "pipeline": steps}

    groups = {"norm_decay_mult": 0.0, "custom_keys": {".cls_token": {"decay_mult": 0.0}, "head": {"lr_mult": 3.0}}}
    return mmcv.Config(
        {
            "model": {"type": "ImageClassifier", **MODELS[name]},
            "data": {"samples_per_gpu": 5, "workers_per_gpu": 0, "persistent_workers": False, "pin_memory": False}
            | {"train": data(["img", "gt_label"]), "val": data(["img"])},
            "optimizer": {"type": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "paramwise_cfg": groups},
            "optimizer_config": {"grad_clip": {"max_norm": 0.3}},
            "lr_config": {"policy": "step", "step": [1]},
            "runner": {"type": "EpochBasedRunner", "max_epochs": epochs},
            "checkpoint_config": {"interval": 1, "max_keep_ckpts": 1},
            "evaluation": {"metric": "accuracy", "metric_options": {"topk": (1,)}, "save_best": "auto"},
            "log_config": {"interval": 1, "hooks": [{"type": "TextLoggerHook"}]},
            **{"workflow": [("train", 1)], "dist_params": {"backend": "nccl"}, "log_level": "ERROR"},
            **{
                "work_dir": str(folder),
                "load_from": None,
                "resume_from": str(folder / "latest.pth") if epochs > 1 else None,
            },
        }
    )


def train(name, images, folder, backends):
    for epochs, backend in enumerate(backends, 1):
        config = config_for(name, images, folder, epochs)
        config.merge_from_dict({"seed": 0, "gpu_ids": [0, 1], "device": device().type})
        with installed(backend):
            if backend is None:  # stock mmcls replicates on accelerators only, and cannot scatter to them
                mmcls.apis.train.wrap_distributed_model = lambda model, _, **keywords: wrap(None, model, **keywords)
            mmcls.apis.set_random_seed(0)
            model = build_classifier(config.model)
            model.init_weights()
            dataset = build_dataset(config.data.train)
            mmcls.apis.train_model(model, dataset, config, True, True, "run", config.device, {})
        torch.distributed.barrier()


@pytest.fixture(scope="module", params=MODELS)
def replicated(request, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # or stock mmcv could not read its own best score
        run_on_ranks(2, train, request.param, images, folder, [None, None])
    return request.param, folder


def accuracies(folder):
    lines = [json.loads(line) for path in sorted(folder.glob("*.log.json")) for line in path.read_text().splitlines()]
    return [line["accuracy_top-1"] for line in lines if line.get("mode") == "val"]


def test_it_trains_keeps_the_best_and_resumes_on_another_backend(replicated, backend, images, tmp_path):
    name, stock = replicated
    run_on_ranks(2, train, name, images, tmp_path, [backend, BACKENDS[BACKENDS.index(backend) - 1]])
    assert saved_in(tmp_path) == saved_in(stock) and saved_in(stock)[0].startswith("best_accuracy")
    assert accuracies(tmp_path) == accuracies(stock) and len(accuracies(stock)) == 2
    for each in saved_in(stock):
        assert_same_checkpoints(tmp_path / each, stock / each)


@pytest.mark.parametrize("replicated", ["vit"], indirect=True)
def test_its_unedited_script_runs_under_torchrun(replicated, images, tmp_path):
    name, stock = replicated
    config_for(name, images, tmp_path, 1).dump(str(tmp_path / "config.py"))
    (tmp_path / "options.YAML").write_bytes("\ufeffbackend: ddp\r\nunits: [TransformerEncoderLayer]\r\n".encode())
    script = Path(mmcls.__file__).parent / ".mim/tools/train.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    torchrun += ["--rdzv_endpoint=127.0.0.1:0", "-m", "anyshard", "run"]
    ours = ["--backend", BACKENDS[-2], "--config", tmp_path / "options.YAML"]
    theirs = [script, tmp_path / "config.py", "--seed", "0", "--cfg-options", "runner.max_epochs=2"]
    done = subprocess.run([*torchrun, *ours, *theirs], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert_same_checkpoints(tmp_path / "latest.pth", stock / "latest.pth")
    assert type(read(tmp_path / "latest.pth")["meta"]["hook_msgs"]["best_score"]) is float
