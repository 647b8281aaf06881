"""DINOv3's text alignment: a frozen vision backbone, and a text tower and two heads that train, each a root."""

import gzip
import json
import subprocess
import sys

from downstream.clones import clone_of, draw_pictures
from downstream.harness import SIMULATED, Job, check
from downstream.preludes import PLAIN_DRAWS, SEEDED_DATA, ZEROS_FOR_EMPTY

TINY = """
import functools, torch
from dinov3.models import vision_transformer as vit
vit.vit_tiny = functools.partial(vit.DinoVisionTransformer, embed_dim=16, depth=2, num_heads=2)
"""
BACKBONE = """
from dinov3.models import build_model_from_cfg
from omegaconf import OmegaConf
torch.manual_seed(0)
model, _ = build_model_from_cfg(OmegaConf.load("vision.yaml"), only_teacher=True)
model.to_empty(device="cpu").init_weights()
torch.save(model.state_dict(), "vision.pth")
"""
TRAINER = {
    "train_dataset_str": "CocoCaptions:split=TRAIN:root=coco",
    "embed_dim": 24,
    "vision_backbone_config": "vision.yaml",
    "vision_backbone_pretrained_weights": "vision.pth",
    "vision_model_train_img_size": 32,
    "vision_model_use_gram_loss": True,
    "text_backbone_config": "text.yaml",
    "text_vocab_path_or_url": "merges.gz",
    "text_model_num_head_blocks": 1,
    "output_dir": "saved",
    "batch_size": 4,
    "lr": 0.01,
    "eps": 1e-3,
    "warmup_length": 0,
    "eval_freq": 0,  # its evaluation stops the stock run with a TypeError
    "do_compile": False,
}
STEPS = (1, 3, 5)


def pictures_and_configs(folder):
    from omegaconf import OmegaConf

    source = clone_of("facebookresearch/dinov3") / "dinov3"

    def derive(name, base, changes):
        OmegaConf.save(OmegaConf.merge(OmegaConf.load(source / base), changes), folder / name)

    derive("vision.yaml", "configs/ssl_default_config.yaml", {"student": {"arch": "vit_tiny", "layerscale": 0.1}})
    sizes = {"vocab_size": 520, "dim": 16, "num_heads": 2, "num_layers": 2}
    derive("text.yaml", "eval/text/configs/text_backbone.yaml", sizes)
    for count in STEPS:
        derive(f"{count}.yaml", "eval/text/configs/dinov3_vitl_text.yaml", {**TRAINER, "max_iteration": count})
    (folder / "merges.gz").write_bytes(gzip.compress(b"merges\nn o"))
    draw_pictures(folder / f"coco/train2014/train2014/{index}.jpg" for index in range(32))
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(32)]
    annotations = [{"image_id": index, "caption": f"noise {index}"} for index in range(32)]
    (captions := folder / "coco/annotations_trainval2014/annotations").mkdir(parents=True)
    (captions / "captions_train2014.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    program = f"import sys; sys.path.append({str(source.parent)!r})\n{TINY}{BACKBONE}"
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)


def job():
    clone = clone_of("facebookresearch/dinov3")
    opening, first, second = (f"trainer_config_file={count}.yaml" for count in STEPS)
    return Job(
        name="DINOv3, text alignment",
        script=clone / "dinov3/eval/text/train_dinotxt.py",
        opening=opening,
        arguments=(first, second),
        checkpoints=("saved/ckpt/2", "saved/ckpt/4"),
        prepare=pictures_and_configs,
        device=SIMULATED,
        prelude=TINY + SEEDED_DATA,
        stock_prelude=PLAIN_DRAWS + ZEROS_FOR_EMPTY,
        python_path=(clone,),
        note="Commit 6876159, in bf16. A prelude adds a tiny ViT, seeds the data, and gives the stock run zeros for "
        "the biases that it never initialises. All runs start from one stock step.",
    )


def test_it_trains_and_resumes_as_the_stock_run_does(tmp_path):
    check(job(), tmp_path)
