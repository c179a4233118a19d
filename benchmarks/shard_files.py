"""Write labelled images as WebDataset does, and as the Hugging Face hub does."""

import io
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

Samples = list[tuple[bytes, int]]


def write_tar(file: Path, samples: Samples) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file.with_suffix(".tar"), "w") as tar:
        for number, (image, label) in enumerate(samples):
            for extension, content in [("jpg", image), ("cls", b"%d" % label)]:
                member = tarfile.TarInfo(f"{number:08}.{extension}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_parquet(file: Path, samples: Samples, compression: str = "none") -> None:
    """In row groups of 100, as the hub has its images."""
    file.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": image, "path": f"{n}.jpg"} for n, (image, _) in enumerate(samples)]
    table = pyarrow.table({"image": images, "label": [label for _, label in samples]})
    pyarrow.parquet.write_table(table, file.with_suffix(".parquet"), 100, compression=compression)
