"""Tell images from other files, and decode them to what a viewer would show."""

import contextlib
import errno
import importlib
import importlib.util
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from utils.errors import UnreadableSample, UsageError

MOST_PIXELS = 250_000_000
MOST_ELONGATION = 1000  # a resize of the short side makes a long strip huge
BACKGROUND = "white"
"""What shows through where an image is transparent."""

# By content, and no others: Pillow would hand an EPS file to Ghostscript, whatever its name.
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000"]
EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
EXTENSIONS |= {".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"}
FOREIGN_EXTENSIONS = {".cr2", ".cr3", ".nef", ".arw", ".dng", ".raf", ".orf", ".rw2"}
FOREIGN_EXTENSIONS |= {".dcm", ".jxl", ".svg", ".psd", ".eps", ".exr", ".tga"}
"""Images that must be converted first. Of a camera's raw file, Pillow would read the thumbnail."""
NOTE_EXTENSIONS = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml"}
START_OF_SCAN = 0xDA
HEIC_REMEDY = "HEIC needs a plug-in: run `pip install pillow-heif`, or convert it to JPEG"

Image.MAX_IMAGE_PIXELS = MOST_PIXELS
# Pillow refuses a PNG with over 1 MB of profile or text. This is as much as the pixels may take.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = 4 * MOST_PIXELS
if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS.append("HEIF")


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_image_name(name: str) -> bool:
    return suffix(name) in EXTENSIONS


def is_image(path: str) -> bool:
    """By its extension or, if that says nothing, by its content."""
    extension = suffix(path)
    if extension in (".heic", ".heif") and "HEIF" not in FORMATS:
        raise UsageError(f"cannot read {path}. {HEIC_REMEDY}.")
    if extension in EXTENSIONS:
        return True
    if extension in NOTE_EXTENSIONS or extension in FOREIGN_EXTENSIONS or not os.path.isfile(path):
        return False
    try:
        with _open(Path(path)):
            return True
    except UnreadableSample:
        return False


def read_image(
    path: Path,
    least_side: int | None = None,
    content: bytes | None = None,
    pixel_range: list[float] | None = None,
) -> np.ndarray:
    """The image the right way up, as uint8 (height, width, channel) with 1 or 3 channels.

    A large JPEG is decoded at a half, a quarter or an eighth, down to a short side of `least_side`.
    With `content`, as from a shard, `path` only names the image.
    """
    if pixel_range and (values := read_deep_image(path, content)) is not None:
        low, high = pixel_range
        shares = np.nan_to_num((values.astype(np.float32) - low) / (high - low)).clip(0, 1)
        return np.atleast_3d((shares * 255 + 0.5).astype(np.uint8))
    with contextlib.suppress(Exception):  # whatever is wrong, Pillow's way below will name it
        if (pixels := _read_plain_jpeg(path, least_side, content)) is not None:
            return pixels
    with _open(path, content) as image:
        if least_side:
            image.draft(None, (least_side, least_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return np.atleast_3d(np.array(_to_8_bits(image)))


def read_deep_image(path: Path, content: bytes | None = None) -> np.ndarray | None:
    """Its values as they are, if it has more than 8 bits."""
    with _open(path, content) as image:
        if image.mode.startswith(("I", "F")):
            return np.asarray(ImageOps.exif_transpose(image))
        if "RGB;16" not in str(image.tile[:1]):
            return None
        high_bytes = np.asarray(ImageOps.exif_transpose(image), np.uint16)
    # Of a colour, Pillow keeps the high byte. Told of the other byte order, it keeps the low one.
    with _open(path, content) as image:
        image.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in image.tile]
        return high_bytes << 8 | np.asarray(ImageOps.exif_transpose(image))


def _swap_byte_order(arguments: Any) -> Any:
    if isinstance(arguments, str):
        return "RGB;16L" if arguments == "RGB;16B" else "RGB;16B"
    return (_swap_byte_order(arguments[0]), *arguments[1:])


def _read_plain_jpeg(
    path: Path, least_side: int | None, content: bytes | None
) -> np.ndarray | None:
    """A short cut for the usual file, with Pillow's very pixels but without its copies."""
    if content is None:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > 1 << 20:
                return None
            content = file.read()
    height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    if colours not in ("Gray", "YCbCr") or max(height, width) > 4000 or min(height, width) < 8:
        return None
    header = _before_the_pixels(content)
    if (least_side and min(height, width) >= 2 * least_side) or b"tiff:Orientation" in header:
        return None
    if (start := header.find(b"Exif\0\0")) >= 0:
        with warnings.catch_warnings(action="ignore"):
            (exif := Image.Exif()).load(content[start : start + (1 << 16)])
            if exif.get(ExifTags.Base.Orientation, 1) != 1:
                return None
    return simplejpeg.decode_jpeg(content, "GRAY" if colours == "Gray" else "RGB")


def _before_the_pixels(jpeg: bytes) -> bytes:
    """The part that can hold an orientation. If its segments are irregular, the whole file."""
    place = 2
    while jpeg[place] == 0xFF and jpeg[place + 1] != 0xFF:
        if jpeg[place + 1] == START_OF_SCAN:
            return jpeg[:place]
        place += 2 + int.from_bytes(jpeg[place + 2 : place + 4])
    return jpeg


@contextlib.contextmanager
def _open(path: Path, content: bytes | None = None) -> Iterator[ImageFile.ImageFile]:
    """A broken file is broken at every start, so a run can skip it and stay exact. A disk's
    error may pass, so it ends the run.
    """
    try:
        source = path.open("rb") if content is None else io.BytesIO(content)
        with source as file, warnings.catch_warnings(action="ignore"):
            start = file.read(12)
            try:
                image = Image.open(file, formats=FORMATS)
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                if max(image.size) > MOST_ELONGATION * min(image.size):
                    raise ValueError(f"one side is over {MOST_ELONGATION} times the other")
                yield image
            except Exception as error:  # a decoder can raise nearly anything
                # EINVAL is a seek to where a broken header points.
                is_the_disks = getattr(error, "errno", None) not in (None, errno.EINVAL)
                if is_the_disks or isinstance(error, MemoryError):
                    raise
                raise UnreadableSample(f"{path}: {_explain(error, start)}") from error
    except OSError as error:
        raise UsageError(f"cannot read the image {path}: {error.strerror}.") from error


def _explain(error: Exception, start: bytes) -> str:
    if not start:
        return "the file is empty"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has over {MOST_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        is_heic = start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in FORMATS
        return HEIC_REMEDY if is_heic else f"it is no image of a known format, but starts {start!r}"
    return str(error) or type(error).__name__


def _to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip nearly all of it to white
        image = _scale_down(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    # What lies under a transparent pixel is arbitrary, and often the colour of the drawing itself.
    image = image if image.mode in ("LA", "RGBA") else image.convert("RGBA")
    flat = Image.new(mode, image.size, BACKGROUND)
    flat.paste(image, mask=image)
    return flat


def _scale_down(image: Image.Image) -> Image.Image:
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {top}")
    grey = (values * 255 + 0.5 if image.mode == "F" else values >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = Image.new("L", (1, 1), BACKGROUND).tobytes()[0]
    return Image.fromarray(grey)
