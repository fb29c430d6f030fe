"""A folder of small JPEG files, with a colour for each class."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 6
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def picture_folder(name, count):
    colours = np.random.default_rng(0).integers(200, size=(CLASSES, 3))
    generator = np.random.default_rng(count)
    for number in range(count):
        pixels = colours[number % CLASSES] + generator.integers(56, size=(36, 44, 3))
        path = Path(name, str(number % CLASSES), f"{number}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return name
