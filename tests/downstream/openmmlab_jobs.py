"""What the OpenMMLab jobs share: made-up pictures, and a config that shrinks one that the package ships."""

import importlib.util
import json
from pathlib import Path

import numpy
from PIL import Image

from downstream.harness import Job

SIZE, CLASSES = 32, ("red", "green", "blue")


def draw_pictures(folder):
    """Noise with a coloured box, labelled for classification, segmentation and detection."""
    random, images, boxes = numpy.random.default_rng(0), [], []
    for index in range(16):
        label, (x, y), side = index % 3, random.integers(0, 12, 2).tolist(), int(random.integers(14, 20))
        pixels, mask = random.integers(0, 120, (SIZE, SIZE, 3), "uint8"), numpy.zeros((SIZE, SIZE), "uint8")
        pixels[y : y + side, x : x + side, label] += 130
        mask[y : y + side, x : x + side] = label + 1
        name = f"{CLASSES[label]}/{index}.png"
        for kind, array in (("images", pixels), ("masks", mask)):
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(folder / kind / name)
        outline = [x, y, x + side, y, x + side, y + side, x, y + side]
        images.append({"id": index, "file_name": name, "width": SIZE, "height": SIZE})
        boxes.append({"id": index + 1, "image_id": index, "category_id": label, "bbox": [x, y, side, side]})
        boxes[-1].update(segmentation=[outline], area=side * side, iscrowd=0)
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    coco = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(coco))


def job(name, package, bases, config, note="", prelude="", **fields):
    """`bases` are paths among the package's own configs, and `config` is what ours changes in them."""
    shipped = Path(importlib.util.find_spec(package).origin).parent / ".mim"

    def prepare(folder):
        importlib.import_module("matplotlib.font_manager")  # its first import rewrites font caches, which verify stops
        draw_pictures(folder)
        settings = {"_base_": [str(shipped / "configs" / base) for base in bases], "work_dir": "out", **config}
        (folder / "config.py").write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))

    return Job(
        name=name,
        script=shipped / "tools/train.py",
        prepare=prepare,
        prelude=f"sys.argv += ['--launcher', 'pytorch']\n{prelude}",
        stock_prelude="import openmmlab_stock",
        python_path=(Path(__file__).parent,),
        note=f"{note} The stock run needs a shim for the CPU.".strip(),
        **fields,
    )
