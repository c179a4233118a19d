"""Images and folders as they really come."""

import io
import os
import shutil
import struct
import unicodedata
import zlib
from signal import SIGKILL

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from support.faults import in_update, send
from support.processes import on_ranks
from support.projects import (
    EVERYTHING,
    TINY,
    assert_same_run,
    parameter_distance,
    rows,
    write_images,
)
from tasks.classification import decoding
from tasks.classification.decoding import read_image
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits, read_data
from utils.errors import UnreadableSample, UsageError

ORANGE = (255, 102, 0)


def encoded(kind="PNG", size=(64, 64)):
    pixels = np.random.RandomState(0).randint(0, 256, (*size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "mode", "colour", "expected"),
    [
        *((kind, "RGB", ORANGE, ORANGE) for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")),
        ("JPEG", "CMYK", (0, 153, 255, 0), ORANGE),
        ("TIFF", "CMYK", (0, 153, 255, 0), ORANGE),
        ("PNG", "P", ORANGE, ORANGE),
        ("JPEG", "L", 77, 77),
        ("PNG", "1", 1, 255),
        ("PNG", "I;16", 0x4000, 64),
        ("TIFF", "I;16B", 0x4000, 64),
        ("PPM", "I", 0x4000, 64),
        ("TIFF", "F", 0.25, 64),
        ("PNG", "RGBA", (*ORANGE, 255), ORANGE),
        ("PNG", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("PNG", "LA", (0, 128), 127),
    ],
)
def test_every_format_and_mode_by_content(tmp_path, kind, mode, colour, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / "wrong.JPG", kind)
    assert read_image(tmp_path / "wrong.JPG")[4, 4].tolist() == pytest.approx(
        np.ravel(expected), abs=3
    )


@pytest.mark.parametrize(("mode", "colour"), [("P", 0), ("L", 9), ("RGB", ORANGE), ("I;16", 900)])
def test_a_transparent_colour_shows_white(tmp_path, mode, colour):
    Image.new(mode, (2, 2), colour).save(tmp_path / "a.png", transparency=colour)
    assert read_image(tmp_path / "a.png").min() == 255


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_all_eight_orientations_load_upright(tmp_path, kind):
    upright = np.kron(np.arange(6).reshape(2, 3) * 50, np.ones((16, 16))).astype(np.uint8)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1], upright.T]
    stored += [np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(
            tmp_path / "a", kind, exif=exif, quality=95 if kind != "TIFF" else None
        )
        loaded = read_image(tmp_path / "a")[..., 0]
        assert np.abs(loaded.astype(int) - upright).mean() < 2, orientation


def segment(marker, payload):
    return bytes([0xFF, marker]) + (len(payload) + 2).to_bytes(2) + payload


@pytest.mark.parametrize("kept_in", ["exif", "xmp"])
@pytest.mark.parametrize("behind", ["nothing", "a thumbnail", "large comments", "padding"])
def test_an_orientation_is_found_anywhere_before_the_pixels(tmp_path, kept_in, behind):
    exif = Image.Exif()
    exif[0x0112] = 6
    turn = exif.tobytes()
    if kept_in == "xmp":
        turn = b'http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation="6"/>'
    before = {
        "nothing": b"",
        "a thumbnail": segment(0xE0, b"JFXX\0\x10" + encoded("JPEG", (8, 8))),
        "large comments": segment(0xFE, bytes(60_000)) * 3,
        "padding": b"\xff" * 3,
    }[behind]
    plain, file = encoded("JPEG", (24, 40)), tmp_path / "a.jpg"
    file.write_bytes(plain[:2] + before + segment(0xE1, turn) + plain[2:])
    assert np.array_equal(read_image(file), np.rot90(Image.open(io.BytesIO(plain)), -1))


@pytest.mark.parametrize("kind", ["profile", "text", "much text"])
def test_no_image_is_skipped_for_its_metadata(tmp_path, kind):
    texts = PngInfo()
    for number in range({"profile": 0, "text": 1, "much text": 40}[kind]):
        texts.add_text(f"note {number}", "x" * 2_000_000, zip=True)
    profile = bytes(3_000_000 if kind == "profile" else 0)
    Image.new("RGB", (2, 2), ORANGE).save(tmp_path / "a.png", pnginfo=texts, icc_profile=profile)
    assert tuple(read_image(tmp_path / "a.png")[0, 0]) == ORANGE


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return encoded()[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + encoded()[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "the file is empty"),
        *((encoded(kind)[:-900], ".") for kind in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")),
        (b"<html>404</html>", "no image of a known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no image of a known format"),
        (b"\0\0\0\x18ftypheic" + bytes(50), "pip install pillow-heif"),
        (png_header(5000, 2), "over 1000 times the other"),
        (png_header(16_000, 16_000), "over 250,000,000 pixels"),
        (png_header(10**6, 10**6), "over 250,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(decoding, "FORMATS", [f for f in decoding.FORMATS if f != "HEIF"])
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableSample, match=rf"a\.jpg: .*{reason}"):
        read_image(tmp_path / "a.jpg")


def test_what_may_pass_or_is_ambiguous_is_not_guessed_at(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="No such file") as caught:
        read_image(tmp_path / "unmounted.jpg")
    assert caught.type is UsageError
    Image.new("F", (2, 2), 300).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableSample, match=r"from 300\.0 to 300\.0, not 0 to 1"):
        read_image(tmp_path / "a.tif")
    monkeypatch.setattr(decoding, "FORMATS", ["PNG"])
    with pytest.raises(UsageError, match=r"a\.HEIC.*pillow-heif"):
        decoding.is_image("a.HEIC")


def contents(folder):
    classes, splits = read_data(Settings(data=str(folder)))
    return classes, {name: split.fingerprint() for name, split in splits.items()}


def test_litter_links_and_spelling_change_nothing(tmp_path, monkeypatch):
    def write(root, form, val):
        names = [unicodedata.normalize(form, name) for name in ("éclair", "f g", "zoë")]
        write_images(root / "train", dict.fromkeys(names, 3))
        write_images(root / val, dict.fromkeys(names[1:], 2))
        return root

    expected = contents(write(tmp_path / "clean", "NFC", "val"))
    assert expected[0] == ["f g", "zoë", "éclair"]
    root = write(tmp_path / "my photos", "NFD", "VALIDATION")
    for folder in (root, root / "train", root / "train/f g"):
        write_images(folder, {"__MACOSX": 1, ".ipynb_checkpoints": 1, "@eaDir": 1})
        for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt", "README", "labels.xlsx"):
            (folder / name).write_text("no image")
    (root / "train/empty").mkdir()
    (root / "train/f g/up").symlink_to("..")
    (root / "VALIDATION/f g").rename(tmp_path / "elsewhere")
    (root / "VALIDATION/f g").symlink_to(tmp_path / "elsewhere")
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: _Reversed(scandir(path)))
    assert contents(root) == expected
    monkeypatch.setenv("HOME", str(tmp_path))
    (settings := Settings(data="~/my photos")).check()
    assert settings.data == str(root)
    shutil.move(tmp_path / "elsewhere", tmp_path / "unmounted")
    with pytest.raises(UsageError, match="f g is a link to"):
        read_data(Settings(data=str(root)))


class _Reversed(list):
    def __enter__(self):
        return self[::-1]

    def __exit__(self, *exception):
        pass


def test_nested_and_oddly_named_images_count_and_others_are_counted(tmp_path, caplog):
    caplog.set_level("INFO")
    write_images(tmp_path, {"train": 1, "valid": 1, "car": 1, "car/2024/may": 1})
    for name in ("car/no extension", "car/a.Jfif", "car/a.NEF", os.fsdecode(b"car/\xe9.png")):
        (tmp_path / name).write_bytes(encoded())
    classes, splits = read_data(Settings(data=str(tmp_path)))
    assert classes == ["car", "train", "valid"] and splits["train"].labels.tolist() == [0] * 5 + [
        1,
        2,
    ]
    assert all(splits["train"].read(index).any() for index in range(7))
    assert "Ignoring 1 image(s) that must be converted" in caplog.text


def _walks(world, folder):
    listed, scandir = [], os.scandir
    os.scandir = lambda path: listed.append(path) or scandir(path)
    return load_splits(Settings(data=str(folder)))[1]["train"].fingerprint(), bool(listed)


def test_only_one_rank_walks(images):
    found = contents(images)[1]["train"]
    assert on_ranks(3, _walks, images) == [(found, True), (found, False), (found, False)]


@pytest.fixture
def damaged(images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "damaged")
    for name in ("train/red/3.png", "train/red/9.png", "val/blue/0.png", "val/blue/1.png"):
        (folder / name).write_bytes(b"" if "3" in name else encoded()[:500])
    return folder


@pytest.mark.slow
def test_a_run_that_skips_stays_exact(train, resume, damaged, run, tmp_path):
    flags = [*EVERYTHING, "--task.data", damaged, "--eval_batch_size", 2]
    flags += ["--optimizer.name", "sgd", "--optimizer.lr", 0.01]
    output = train(tmp_path / "unbroken", *flags).expect().output
    assert output.count("red/3.png: the file is empty") == 1 and "blue/1.png" in output
    last = rows(tmp_path / "unbroken")[-1]
    assert (last["train/skipped"], last["val/skipped"], last["val/samples"]) == (2, 2, 9)
    train(run, *flags, before=[in_update(6, send(SIGKILL))]).expect(-SIGKILL)
    resume(run, "--num_workers", 0).expect()
    assert_same_run(run, tmp_path / "unbroken")
    train(tmp_path / "two", *flags, "--parallel", "fsdp", ranks=2).expect()
    assert parameter_distance(tmp_path / "two", run) < 1e-5
    for key in ("train/skipped", "val/skipped", "val/samples"):
        assert rows(tmp_path / "two")[-1][key] == last[key]


def test_skipping_has_an_end(train, damaged, run):
    for file in damaged.glob("val/*/*"):
        file.write_bytes(b"")
    flags = [*TINY, "--task.data", damaged, "--steps", 1]
    train(run, *flags).expect_mistake("none of the 3 val images", "--task.as_is unreadable")
    train(run, *flags, "--task.as_is", "unreadable").expect_mistake("in a row are unread")
