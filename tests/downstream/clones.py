"""For code bases with no released package: their clones, in the folder DOWNSTREAM_CLONES, and pictures to train on."""

import os
from pathlib import Path

import numpy as np
from PIL import Image


def clone_of(repository):
    folder = Path(os.environ.get("DOWNSTREAM_CLONES", "."), repository.partition("/")[2]).absolute()
    assert folder.is_dir(), f"Clone {repository} into a folder, and name that in DOWNSTREAM_CLONES."
    return folder


def draw_pictures(paths):
    generator = np.random.default_rng(0)
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)).save(path)
