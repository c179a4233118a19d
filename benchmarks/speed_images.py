"""Training crops a second on one core: the project's real loader against timm's.

For photos, both cut bicubic 224-pixel crops of 35% to 100% of the area, flip them, and make
batches of 32.
"""

import itertools
import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from timm.data import ImageDataset, create_loader

from generated import generate_project
from shard_files import write_parquet, write_tar
from timing import Bench, Clock, enter

BATCH = 32
RESNET = ["--task.model", "resnet50", "--task.image_size", "224"]
FEWEST_PHOTOS = BATCH + 1  # a batch to train on, and one for validation


def drain(batches: Iterable[Any], clock: Clock) -> None:
    torch.set_num_threads(1)
    for _ in itertools.chain.from_iterable(itertools.repeat(batches)):
        clock.tick()


def ours(
    project: Path, data: Path | str, flags: list[str], clock: Clock, batch: int = BATCH
) -> None:
    enter(project)
    from engine.loop.loading import Loaders
    from engine.loop.orders import Order
    from engine.loop.task import create_task
    from engine.process.batch_sizes import plan_batches
    from engine.settings.load import load_config
    from utils.data import SampleStream
    from utils.distributed import init_training

    flags = ["--task.data", str(data), "--task.overlap", "keep", *flags]  # the photos are repeated
    task = create_task(load_config(flags).task)
    dataset = task.build_dataset("train")
    stream = SampleStream(partial(task.epoch_indices, dataset), 0)
    loaders = Loaders(task.collate, init_training("cpu"), seed=0, num_workers=0)
    drain(loaders.training(dataset, Order(stream, plan_batches(batch, batch)), 0), clock)


def with_timm(data: Path, as_bytes: bool, clock: Clock) -> None:
    """With its prefetcher, timm leaves uint8 for the device to normalise, as the project does."""
    loader: Any = create_loader(
        ImageDataset(str(data / "train")),
        224,
        BATCH,
        is_training=True,
        scale=(0.35, 1.0),
        color_jitter=0,
        interpolation="bicubic",
        num_workers=0,
        persistent_workers=False,
        use_prefetcher=as_bytes,
        device=torch.device("cpu"),
    )
    drain(loader.loader if as_bytes else loader, clock)


def _layout(bench: Bench, most: int) -> list[tuple[Path, Path]]:
    """The user's JPEGs, each with a place in an image folder of two classes."""
    folders = ["val/0", *(f"train/{number % 2}" for number in range(most))]
    places = [bench.folder / f"data/{folder}/{number}.jpg" for number, folder in enumerate(folders)]
    for place in places:
        place.parent.mkdir(parents=True, exist_ok=True)
    return list(zip(bench.photos, places, strict=False))


def _compare(bench: Bench, title: str, count: int, cached: bool) -> None:
    project, data = generate_project(bench.folder), bench.folder / "data"
    sizes = [file.stat().st_size for file in data.glob("train/*/*")]
    title += f" of {sum(sizes) / len(sizes) / 1000:,.0f} kB"
    peers = {
        "timm, normalised floats": partial(with_timm, data, False),
        "timm, uint8 for its prefetcher": partial(with_timm, data, True),
    }
    bench.take_turns(
        title, count, {"the project": partial(ours, project, data, RESNET), **peers}, BATCH
    )
    if cached:
        quick = partial(ours, project, data, [*RESNET, "--task.cache_side", "256"])
        bench.take_turns(f"{title}, cached at 256", count, {"the project": quick, **peers}, BATCH)


def jpegs(bench: Bench) -> None:
    for source, place in _layout(bench, 384):
        shutil.copyfile(source, place)
    _compare(bench, "ImageNet-sized JPEGs", 3, cached=True)


def shards(bench: Bench) -> None:
    writers: dict[str, Any] = {
        "tar": write_tar,
        "Parquet": write_parquet,
        "Parquet with Snappy": partial(write_parquet, compression="snappy"),
    }
    for source, place in _layout(bench, 384):
        shutil.copyfile(source, place)
    project = generate_project(bench.folder)
    contenders = {"a folder": partial(ours, project, bench.folder / "data", RESNET)}
    for name, write in writers.items():
        for split in ("train", "val"):
            files = sorted(bench.folder.glob(f"data/{split}/*/*"))
            write(
                bench.folder / name / split, [(f.read_bytes(), int(f.parent.name)) for f in files]
            )
        contenders[name] = partial(ours, project, bench.folder / name, RESNET)
    bench.take_turns("The same JPEGs from shards", 3, contenders, BATCH)


def whole_batches(bench: Bench) -> None:
    project, batch = generate_project(bench.folder), 128
    contenders = {
        name: partial(ours, project, "fashion_mnist", ["--task.whole_batches", value], batch=batch)
        for name, value in [("whole batches", "true"), ("image by image", "false")]
    }
    bench.take_turns("Fashion-MNIST, shifted and flipped", 20, contenders, batch)


def photos(bench: Bench) -> None:
    """Each is a 2 x 2 mosaic of the small ones, enlarged to 4000 x 3000."""
    pairs = _layout(bench, BATCH)
    for number, (_, place) in enumerate(pairs):
        photo = Image.new("RGB", (4000, 3000))
        for tile in range(4):
            part = Image.open(pairs[(number + tile) % len(pairs)][0]).convert("RGB")
            photo.paste(part.resize((2000, 1500)), (tile % 2 * 2000, tile // 2 * 1500))
        photo.save(place, quality=90)
    _compare(replace(bench, repeats=1), "12-megapixel photos", 1, cached=False)
