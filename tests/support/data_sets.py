"""Small image data sets in the forms that are published, and what the project makes of them."""

import io
import json
import shlex
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from config import Config
from engine.settings.load import GROUPS
from engine.settings.parsing import split_flags
from engine.settings.schema import Schema
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits


def noise(seed, size=8, kind="PNG"):
    pixels = np.random.RandomState(seed).randint(0, 256, (size, size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def put(root, files):
    """A name alone is an image of noise, and a list is a text's lines."""
    files = files if isinstance(files, dict) else dict.fromkeys(files)
    for number, (name, content) in enumerate(files.items()):
        if isinstance(content, list):
            content = "".join(f"{line}\n" for line in content).encode()
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(noise(number) if content is None else content)
    return root


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file


def write_parquet(file, columns, names=None, **options):
    """With `names`, as the hub's library writes the class names of the column `label`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns)
    if names:
        feature = {"names": names, "_type": "ClassLabel"}
        if isinstance(columns["label"][0], list):
            feature = {"feature": feature, "_type": "List"}
        facts = {"info": {"features": {"image": {"_type": "Image"}, "label": feature}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(facts)})
    pq.write_table(table, file, **options)
    return file


class Reading:
    """What train.py reads with these flags."""

    def __init__(self, caplog, cache, data, *flags):
        caplog.clear()
        caplog.set_level("INFO")
        flags = ["--task.data", data, "--task.data_dir", cache, *flags]
        self.again = lambda *more: Reading(caplog, cache, data, *flags[4:], *more)
        schema = Schema(Config, GROUPS | {"task": Settings})
        self.settings = schema.build(schema.read(split_flags(list(map(str, flags))))).task
        self.settings.check()
        self.classes, self.splits = load_splits(self.settings)
        self.report = "\n".join(caplog.messages)
        self.warnings = [r.getMessage() for r in caplog.records if r.levelname == "WARNING"]
        self.sizes = {name: len(split) for name, split in self.splits.items()}

    def labels(self, *names):
        """Each file's class or set of tags, by its name without the extension."""
        found = {}
        for split in (self.splits[name] for name in names or self.splits):
            for path, label in zip(split.names(), split.labels, strict=True):
                tags = {self.classes[tag] for tag in np.flatnonzero(label)}
                found[Path(path).stem] = tags if label.ndim else self.classes[label]
        return found

    def follow_the_advice(self, *words):
        """Read again, with the flags of the one warning's first remedy."""
        (warning,) = self.warnings
        assert all(word in warning for word in words), warning
        advice = shlex.split(warning[warning.index(" --task.") :].split(". If ")[0])
        flags = []
        while advice and advice[0].startswith("--task."):
            flags += [advice.pop(0)] if "=" in advice[0] else [advice.pop(0), advice.pop(0)]
        cured = self.again(*flags)
        assert not cured.warnings
        return cured
