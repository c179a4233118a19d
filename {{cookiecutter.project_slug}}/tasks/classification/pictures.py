"""Pictures for TensorBoard and evaluate.py."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

MOST_CLASSES_NAMED = 40
WHITE, BLUE = np.array([255, 255, 255]), np.array([20, 70, 150])


def draw_grid(images: Tensor) -> Image.Image:
    """Of images with values from 0 to 255."""
    return to_pil_image(make_grid(images[:32].clamp(0, 255).byte().cpu(), pad_value=255))


def draw_confusion(counts: Tensor, classes: list[str]) -> Image.Image:
    """A row for each true class, a column for each prediction; shaded by the share of the row."""
    shares = (counts / counts.sum(1, keepdim=True).clamp(min=1)).sqrt().numpy()[..., None]
    is_named = len(classes) <= MOST_CLASSES_NAMED
    cell = 44 if is_named else max(1, 1000 // len(classes))
    side = cell * len(classes)
    shading = Image.fromarray((WHITE + shares * (BLUE - WHITE)).astype(np.uint8))
    shading = shading.resize((side, side), Image.Resampling.NEAREST)
    if not is_named:
        return shading

    # Numbered, because the built-in font has only Latin letters.
    font = ImageFont.load_default(13)
    names = [f"{' '.join(name.split())[:24]}  {number}" for number, name in enumerate(classes)]
    left, top = 20 + max(50, *(int(font.getlength(name)) for name in names)), 50
    picture = Image.new("RGB", (left + side + 10, top + side + 10), "white")
    picture.paste(shading, (left, top))
    draw = ImageDraw.Draw(picture)
    draw.text((left + side / 2, 14), "predicted", "black", font, "mm")
    draw.text((left - 8, top - 12), "true", "black", font, "rm")
    for row, name in enumerate(names):
        middle = (row + 0.5) * cell
        draw.text((left - 8, top + middle), name, "black", font, "rm")
        draw.text((left + middle, top - 12), str(row), "black", font, "mm")
        for column, count in enumerate(counts[row].tolist()):
            colour = "white" if shares[row, column] > 0.6 else "black" if count else "silver"
            draw.text((left + (column + 0.5) * cell, top + middle), str(count), colour, font, "mm")
    return picture
