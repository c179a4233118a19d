"""Time a generated project against its peers, interleaved and repeated in one run.

pip install lightning accelerate
python benchmarks/speed.py --photos FOLDER_OF_JPEGS
python benchmarks/speed.py resnet --device cuda --repeats 3
"""

import argparse
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

import speed_images
import speed_loss
import speed_overheads
import speed_steps
from timing import Bench

PEERS = ["lightning", "accelerate"]
WORKS = {
    "mlp": speed_steps.mlp,
    "resnet": speed_steps.resnet,
    "dispatch": speed_steps.dispatch,
    "minimal": speed_steps.minimal,
    "jpegs": speed_images.jpegs,
    "photos": speed_images.photos,
    "shards": speed_images.shards,
    "batches": speed_images.whole_batches,
    "loss": speed_loss.loss,
    "save": speed_overheads.save,
    "start": speed_overheads.start_up,
    "one_step": speed_overheads.one_step,
    "memory": speed_overheads.memory,
}


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time a generated project against its peers.")
    parser.add_argument("works", nargs="*", help=f"of {', '.join(WORKS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--photos", type=Path, help="a folder with a few hundred ImageNet JPEGs")
    parser.add_argument("--repeats", type=int, default=5, help="more are steadier; 5 by default")
    parser.add_argument(
        "--beside", metavar="COMMIT", help="mlp and one_step also time its train.py"
    )
    arguments = parser.parse_args()
    works = arguments.works = arguments.works or list(WORKS)
    if unknown := set(works) - set(WORKS):
        parser.error(f"unknown work: {', '.join(unknown)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda, but torch finds no GPU here")
    if {"mlp", "resnet", "dispatch"} & set(works) and not all(map(find_spec, PEERS)):
        parser.error(f"mlp, resnet and dispatch need the peers: pip install {' '.join(PEERS)}")
    files = sorted(arguments.photos.rglob("*")) if arguments.photos else []
    arguments.jpegs = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg")]
    needs_photos = {"jpegs", "photos", "shards"} & set(works)
    if needs_photos and len(arguments.jpegs) < speed_images.FEWEST_PHOTOS:
        found = f"; {arguments.photos} has {len(arguments.jpegs)}" if arguments.photos else ""
        parser.error(f"images need --photos with {speed_images.FEWEST_PHOTOS} JPEGs or more{found}")
    return arguments


def main() -> None:
    arguments = read_arguments()
    for stop in (signal.SIGTERM, signal.SIGHUP):  # an orderly exit ends the frozen contenders
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    for work in arguments.works:
        with tempfile.TemporaryDirectory() as folder:
            settings = arguments.device, arguments.repeats, arguments.jpegs, arguments.beside
            WORKS[work](Bench(Path(folder), *settings))


if __name__ == "__main__":
    main()
