"""Small image data sets in the forms that are published, and what the project makes of them."""

import io
import json
import shlex
import tarfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from config import Config
from engine.settings.load import GROUPS
from engine.settings.parsing import split_flags
from engine.settings.schema import Schema
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits
from utils.errors import UsageError


def noise(seed, size=8, kind="PNG"):
    pixels = np.random.RandomState(seed).randint(0, 256, (size, size, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def put(root, files):
    """A name alone is an image of noise, and a list is a text's lines."""
    files = files if isinstance(files, dict) else dict.fromkeys(files)
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(f"{line}\n" for line in content).encode()
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(noise(zlib.crc32(name.encode())) if content is None else content)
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


class Reader:
    """Reads data as train.py would under some flags."""

    def __init__(self, caplog, cache):
        self.caplog, self.cache = caplog, cache

    def __call__(self, data, *flags):
        return Reading(self, data, flags)

    def stops(self, data, *flags, says):
        with pytest.raises(UsageError, match=says) as caught:
            self(data, *flags)
        return Stop(str(caught.value), partial(self, data, *flags))


class Stop:
    def __init__(self, message, again):
        self.message, self.again = message, again

    def follow(self, words=""):
        """Read again, with the flags of the first advice that has these words."""
        lines = [line for line in self.message.splitlines()[1:] if words in line]
        advice = next(line for line in lines if line.startswith("  "))
        return self.again(*shlex.split(advice[advice.index(": --task.") + 2 :]))

    def as_it_is(self):
        return self.follow("as it is")


class Reading:
    def __init__(self, reader, data, flags):
        caplog = reader.caplog
        caplog.clear()
        caplog.set_level("INFO")
        self.again = partial(reader, data, *flags)
        flags = ["--task.data", data, "--task.data_dir", reader.cache, *flags]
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
