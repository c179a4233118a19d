"""Time a generated project against its peers, interleaved and repeated in one run.

pip install lightning accelerate
python benchmarks/speed.py --photos FOLDER_OF_JPEGS
python benchmarks/speed.py resnet --device cuda --repeats 3
"""

import argparse
import tempfile
from pathlib import Path

import speed_images
import speed_overheads
import speed_steps
from timing import Bench

WORKS = {
    "mlp": speed_steps.mlp,
    "resnet": speed_steps.resnet,
    "dispatch": speed_steps.dispatch,
    "jpegs": speed_images.jpegs,
    "photos": speed_images.photos,
    "save": speed_overheads.save,
    "start": speed_overheads.start_up,
    "memory": speed_overheads.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a generated project against its peers.")
    parser.add_argument("works", nargs="*", help=f"of {', '.join(WORKS)}; all by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--photos", type=Path, help="a folder with a few hundred ImageNet JPEGs")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    works = arguments.works or list(WORKS)
    if unknown := set(works) - set(WORKS):
        parser.error(f"unknown work: {', '.join(unknown)}")
    if {"jpegs", "photos"} & set(works) and not arguments.photos:
        parser.error("jpegs and photos need --photos")
    for work in works:
        with tempfile.TemporaryDirectory() as folder:
            WORKS[work](Bench(Path(folder), arguments.device, arguments.repeats, arguments.photos))


if __name__ == "__main__":
    main()
