"""The code bases on mmcv 1.x, each through the tools/train.py and the configs in its package."""
# ruff: noqa: C408  (OpenMMLab writes its configs with dict)

import pytest

from downstream.harness import BACKENDS, check
from downstream.openmmlab_jobs import CLASSES, SIZE, job

LOAD, NORMALIZE = dict(type="LoadImageFromFile"), dict(type="Normalize", mean=[90.0] * 3, std=[60.0] * 3)
TO_TENSOR = dict(type="ImageToTensor", keys=["img"])
LOADER = dict(samples_per_gpu=4, workers_per_gpu=0, persistent_workers=False)
RESNET = dict(depth=18, stem_channels=4, base_channels=4)
SGD = dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4)
MISSING_FROM_MMGEN = """
import types
for name in ("", ".augment", ".misc"):
    module = sys.modules[f"mmgen.models.architectures.stylegan.ada{name}"] = types.ModuleType(name)
    module.AugmentPipe = module.constant = None
"""


def collect(*keys):
    return dict(type="Collect", keys=["img", *keys])


def for_testing(*steps):
    transforms = [dict(type="Resize", keep_ratio=True), dict(type="RandomFlip"), NORMALIZE, *steps]
    return [LOAD, dict(type="MultiScaleFlipAug", img_scale=(SIZE, SIZE), flip=False, transforms=transforms)]


def on_mmcv(name, package, bases, config, *, length="runner.max_epochs", saves="epoch", each=1, **fields):
    """Trains for `each` epochs or iterations, and resumes for as many."""
    start = "config.py --seed 0"
    fields.setdefault("packages", (package, "mmcv-full"))
    return job(
        name,
        package,
        bases,
        {"log_config": dict(interval=1), "checkpoint_config": dict(interval=each), **config},
        arguments=(
            f"{start} --cfg-options {length}={each}",
            f"{start} --resume-from out/{saves}_{each}.pth --cfg-options {length}={2 * each}",
        ),
        checkpoints=(f"out/{saves}_{each}.pth", f"out/{saves}_{2 * each}.pth"),
        **fields,
    )


def classification():
    def data(*keys):
        return dict(type="CustomDataset", data_prefix="images", pipeline=[LOAD, NORMALIZE, TO_TENSOR, collect(*keys)])

    config = dict(
        model=dict(backbone=dict(RESNET, frozen_stages=1), head=dict(in_channels=32, num_classes=3, topk=(1,))),
        data=dict(LOADER, train=data("gt_label"), val=data()),
        optimizer_config=dict(grad_clip=dict(max_norm=0.5)),
        optimizer=SGD,
        lr_config=dict(policy="step", step=[1]),
        runner=dict(type="EpochBasedRunner"),
        evaluation=dict(metric="accuracy", metric_options=dict(topk=(1,)), save_best="auto"),
    )
    bases = ["_base_/models/resnet18.py", "_base_/default_runtime.py"]
    return on_mmcv("mmcls: ResNet", "mmcls", bases, config, metric=r"accuracy_top-1: ([\d.]+)")


def segmentation():
    files = dict(type="CustomDataset", img_dir="images", ann_dir="masks", img_suffix=".png", classes=("none", *CLASSES))
    flip = dict(type="RandomFlip", prob=0.5)
    steps = [LOAD, dict(type="LoadAnnotations"), flip, NORMALIZE, dict(type="DefaultFormatBundle")]
    config = dict(
        model=dict(
            pretrained=None,
            backbone=RESNET,
            decode_head=dict(in_channels=32, channels=8, num_classes=4, pool_scales=(1, 2)),
            auxiliary_head=dict(in_channels=16, channels=8, num_classes=4),
        ),
        data=dict(
            LOADER,
            train=dict(files, pipeline=[*steps, collect("gt_semantic_seg")]),
            val=dict(files, pipeline=for_testing(TO_TENSOR, collect())),
        ),
        evaluation=dict(interval=3),
    )
    bases = ["_base_/models/pspnet_r50-d8.py", "_base_/schedules/schedule_20k.py", "_base_/default_runtime.py"]
    return on_mmcv(
        "mmsegmentation: PSPNet with SyncBN",
        "mmseg",
        bases,
        config,
        **dict(length="runner.max_iters", saves="iter", each=3),
        metric=r"mIoU: ([\d.]+)",
        packages=("mmsegmentation", "mmcv-full"),
    )


def detection():
    files = dict(type="CocoDataset", ann_file="coco.json", img_prefix="images", classes=CLASSES)
    steps = [LOAD, dict(type="LoadAnnotations", with_mask=True), dict(type="RandomFlip", flip_ratio=0.5), NORMALIZE]
    steps += [dict(type="Pad", size_divisor=32), dict(type="DefaultFormatBundle")]
    narrow, few = dict(out_channels=8), dict(max_per_img=20)
    config = dict(
        model=dict(
            backbone=dict(RESNET, init_cfg=None),
            neck=dict(narrow, in_channels=[4, 8, 16, 32]),
            rpn_head=dict(in_channels=8, feat_channels=8, anchor_generator=dict(scales=[4])),
            roi_head=dict(
                bbox_roi_extractor=narrow,
                bbox_head=dict(in_channels=8, fc_out_channels=16, num_classes=3),
                mask_roi_extractor=narrow,
                mask_head=dict(num_convs=1, in_channels=8, conv_out_channels=8, num_classes=3),
            ),
            train_cfg=dict(rpn_proposal=few),
            test_cfg=dict(rpn=few),
        ),
        data=dict(
            LOADER,
            train=dict(files, pipeline=[*steps, collect("gt_bboxes", "gt_labels", "gt_masks")]),
            test={},
            val=dict(files, pipeline=for_testing(TO_TENSOR, collect())),
        ),
        optimizer_config=dict(grad_clip=dict(_delete_=True, max_norm=5)),
        lr_config=dict(warmup=None),
        evaluation=dict(metric=["bbox", "segm", "proposal"]),
    )
    bases = ["_base_/models/mask_rcnn_r50_fpn.py", "_base_/schedules/schedule_1x.py", "_base_/default_runtime.py"]
    return on_mmcv(
        "mmdetection: Mask R-CNN", "mmdet", bases, config, metric=r"\(AR\) .* all . maxDets=100 . = ([\d.]+)"
    )


def self_supervised(name, base, backbone, width, **config):
    view = [dict(type="RandomResizedCrop", size=SIZE, scale=(0.5, 1.0)), dict(type="ToTensor")]
    source, layers = dict(data_prefix="images", ann_file=None), dict(hid_channels=16, out_channels=8)
    config.update(
        model=dict(
            base_momentum=0.5,
            backbone=backbone,
            neck=dict(layers, in_channels=width),
            head=dict(predictor=dict(layers, in_channels=8)),
        ),
        data=dict(LOADER, train=dict(data_source=source, pipelines=[view, view])),
        lr_config=dict(warmup=None),
    )
    return on_mmcv(f"mmselfsup: {name}", "mmselfsup", [f"selfsup/{base}"], config)


def byol():
    return self_supervised(
        "BYOL with LARS",
        "byol/byol_resnet50_8xb32-accum16-coslr-200e_in1k.py",
        RESNET,
        32,
        optimizer=dict(lr=0.3),
        optimizer_config=dict(update_interval=2),
        custom_hooks=[dict(type="BYOLHook", update_interval=2)],
    )


def moco():
    arch = dict(_delete_=True, embed_dims=16, num_layers=2, num_heads=2, feedforward_channels=24)
    return self_supervised(
        "MoCo v3",
        "mocov3/mocov3_vit-small-p16_32xb128-fp16-coslr-300e_in1k-224.py",
        dict(arch=arch, img_size=SIZE, patch_size=8),
        16,
        optimizer=dict(eps=1e-3),  # or Adam would blow up the rounding of gradients that are zero in theory
        fp16=None,
    )


def generation(name="mmgeneration: GAN with DynamicIterBasedRunner", **changes):
    steps = [dict(LOAD, key="real_img", io_backend="disk"), dict(NORMALIZE, keys=["real_img"], to_rgb=False)]
    steps += [dict(TO_TENSOR, keys=["real_img"]), dict(type="Collect", keys=["real_img"], meta_keys=["real_img_path"])]
    files = dict(type="UnconditionalImageDataset", imgs_root="images", pipeline=steps)
    penalty = dict(discriminator="disc", real_data="real_imgs", fake_data="fake_imgs")
    config = dict(
        model=dict(
            generator=dict(output_scale=SIZE, base_channels=16, noise_size=8),
            discriminator=dict(input_scale=SIZE, base_channels=4, default_norm_cfg=dict(type="GN", num_groups=2)),
            disc_auxiliary_loss=dict(type="GradientPenaltyLoss", norm_mode="HWC", data_info=penalty),
        ),
        train_cfg=dict(use_ema=True),
        optimizer={part: dict(lr=0.01, eps=1e-3) for part in ("generator", "discriminator")},
        data=dict(LOADER, train=files, val=files),
        lr_config=None,
        custom_hooks=[
            dict(type="VisualizeUnconditionalSamples", output_dir="samples", interval=2),
            dict(
                type="ExponentialMovingAverageHook",
                **dict(module_keys=("generator_ema",), interval=1, interp_cfg=dict(momentum=0.5), priority="VERY_HIGH"),
            ),
        ],
        custom_imports=dict(imports=["mmgen_metric"]),
        evaluation=dict(type="GenerativeEvalHook", interval=3, metrics=dict(type="MeanDistance", num_images=8)),
    )
    bases = ["_base_/models/dcgan/dcgan_64x64.py", "_base_/default_runtime.py"]
    return on_mmcv(
        name,
        "mmgen",
        bases,
        config | changes,
        **dict(length="total_iters", saves="ckpt/out/iter", each=3),
        metric=r"fid: ([\d.]+)",
        prelude=MISSING_FROM_MMGEN,
        note="All runs get an empty `ada` package, which the release imports but lacks, and a simple metric.",
    )


def generation_by_parts():
    name = "mmgeneration: GAN with a wrapper for each network"
    return generation(name, use_ddp_wrapper=True, runner=dict(is_dynamic_ddp=False), find_unused_parameters=False)


JOBS = [byol, generation, segmentation, classification, moco, detection, generation_by_parts]


@pytest.mark.parametrize("describe", JOBS)
def test_it_gives_the_stock_weights(describe, tmp_path):
    check(describe(), tmp_path)


@pytest.mark.core
def test_mmcls_gives_the_stock_weights_on_two_backends(tmp_path):
    check(classification(), tmp_path, BACKENDS[-1:], crosses=False)
