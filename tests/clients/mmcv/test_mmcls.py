"""Released mmcls, unmodified, through `train_model`. tests/downstream runs its own training script."""

import json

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

MODEL = {
    "type": "ImageClassifier",
    "backbone": {
        "type": "VisionTransformer",
        "arch": {"embed_dims": 12, "num_layers": 3, "num_heads": 2, "feedforward_channels": 17},
        **{"img_size": 16, "patch_size": 4},
    },
    "head": {"type": "VisionTransformerClsHead", "in_channels": 12, "num_classes": 5},
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), numpy.random.default_rng(0)
    for index in range(20):
        pixels = random.integers(0, 100, (16, 16, 3)) + 30 * (index % 5)
        mmcv.imwrite(pixels.astype("uint8"), str(folder / f"class{index % 5}" / f"{index}.png"))
    return folder


def config_for(images, folder, epochs):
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
            "model": MODEL,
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


def train(images, folder, backends):
    for epochs, backend in enumerate(backends, 1):
        config = config_for(images, folder, epochs)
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


@pytest.fixture(scope="module")
def stock(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # or stock mmcv could not read its own best score
        run_on_ranks(2, train, images, folder, [None, None])
    return folder


def accuracies(folder):
    lines = [json.loads(line) for path in sorted(folder.glob("*.log.json")) for line in path.read_text().splitlines()]
    return [line["accuracy_top-1"] for line in lines if line.get("mode") == "val"]


def test_it_trains_keeps_the_best_and_resumes_on_another_backend(stock, backend, images, tmp_path):
    run_on_ranks(2, train, images, tmp_path, [backend, BACKENDS[BACKENDS.index(backend) - 1]])
    assert saved_in(tmp_path) == saved_in(stock) and saved_in(stock)[0].startswith("best_accuracy")
    assert accuracies(tmp_path) == accuracies(stock) and len(accuracies(stock)) == 2
    for each in saved_in(stock):
        assert_same_checkpoints(tmp_path / each, stock / each)
    assert type(read(tmp_path / saved_in(stock)[0])["meta"]["hook_msgs"]["best_score"]) is float
