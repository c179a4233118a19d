"""Draw a small image folder of shapes, so that a first run needs neither data nor a network."""

import logging
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

from utils.errors import UsageError
from utils.reading.caching import publish
from utils.storage.shared_disks import private_folder

log = logging.getLogger(__name__)

SIZE = 32
OVERSAMPLING = 4
IMAGES_PER_CLASS = {"train": 160, "val": 40}

# Each outline is the distance of its corners from the centre, at equal angles.
OUTLINES = {
    "circle": [0.9] * 32,
    "cross": [1.1, 0.2] * 4,
    "ring": [0.9] * 32,
    "square": [1.0] * 4,
    "star": [1.1, 0.5] * 5,
    "triangle": [1.1] * 3,
}


def write_sample(folder: Path) -> Path:
    """Draw it unless it is there. Of processes that start together, the first to finish counts."""
    if folder.is_dir():
        return folder
    log.info("No --task.data, so drawing a sample of shapes in %s", folder)
    generator = random.Random(0)
    try:
        with private_folder(folder.parent) as private:
            for split, count in IMAGES_PER_CLASS.items():
                for shape in OUTLINES:
                    (private / split / shape).mkdir(parents=True)
                    for number in range(count):
                        _draw(shape, generator).save(private / split / shape / f"{number:03d}.png")
            publish(private, folder)
    except OSError as error:
        raise UsageError(
            f"cannot write the sample to {folder}: {error.strerror}. Set --task.data_dir."
        ) from error
    return folder


def _draw(shape: str, generator: random.Random) -> Image.Image:
    side = SIZE * OVERSAMPLING
    background = tuple(generator.randrange(0, 100) for _ in range(3))
    colour = tuple(generator.randrange(130, 256) for _ in range(3))
    x, y = (side * generator.uniform(0.4, 0.6) for _ in range(2))
    radius, turn = side * generator.uniform(0.25, 0.38), generator.uniform(0, math.tau)

    image = Image.new("RGB", (side, side), background)
    draw, outline = ImageDraw.Draw(image), OUTLINES[shape]
    corners = []
    for index, reach in enumerate(outline):
        angle = turn + math.tau * index / len(outline)
        corners.append((x + radius * reach * math.cos(angle), y + radius * reach * math.sin(angle)))
    draw.polygon(corners, fill=colour)
    if shape == "ring":
        hole = radius / 2
        draw.ellipse((x - hole, y - hole, x + hole, y + hole), fill=background)
    return image.reduce(OVERSAMPLING)
