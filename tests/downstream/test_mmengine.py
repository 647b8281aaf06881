"""mmpretrain, a code base on mmengine, through the tools/train.py and the configs in its package."""
# ruff: noqa: C408  (OpenMMLab writes its configs with dict)

from downstream.harness import check
from downstream.openmmlab_jobs import SIZE, job


def loader(shuffle):
    steps = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    dataset = dict(type="CustomDataset", data_prefix="images", pipeline=steps)
    sampler = dict(type="DefaultSampler", shuffle=shuffle)
    return dict(batch_size=2, num_workers=1, pin_memory=False, dataset=dataset, sampler=sampler)


def test_mmpretrain_gives_the_stock_weights(tmp_path):
    arch = dict(_delete_=True, embed_dims=16, num_layers=2, num_heads=2, feedforward_channels=24)
    config = dict(
        model=dict(backbone=dict(arch=arch, img_size=SIZE, patch_size=8), head=dict(in_channels=16, num_classes=3)),
        data_preprocessor=dict(num_classes=3, mean=[90.0] * 3, std=[60.0] * 3),
        train_dataloader=loader(True),
        val_dataloader=loader(False),
        val_evaluator=dict(type="Accuracy"),
        optim_wrapper=dict(
            optimizer=dict(type="Lamb", lr=0.02, weight_decay=0.01, eps=1e-3),
            clip_grad=dict(max_norm=0.5),
            accumulative_counts=2,
        ),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        val_cfg={},
        default_hooks=dict(checkpoint=dict(save_best="auto")),
        custom_hooks=[dict(type="EMAHook", momentum=0.3)],
        randomness=dict(seed=0),
    )
    mmpretrain = job(
        "mmpretrain: ViT with LAMB and EMA",
        "mmpretrain",
        ["_base_/models/vit-base-p16.py", "_base_/default_runtime.py"],
        config,
        arguments=("config.py", "config.py --resume out/epoch_1.pth --cfg-options train_cfg.max_epochs=2"),
        checkpoints=("out/epoch_1.pth", "out/epoch_2.pth"),
        metric=r"accuracy/top1: ([\d.]+)",
        packages=("mmpretrain", "mmengine"),
    )
    check(mmpretrain, tmp_path)
