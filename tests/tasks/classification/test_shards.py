"""Shards give the run that a folder of the same images gives, and name what is wrong with them."""

import gzip
import os
import pickle
import subprocess
import sys
from signal import SIGKILL

import numpy as np
import pytest

from support.data_sets import noise, write_parquet, write_tar
from support.faults import in_update, send
from support.projects import EVERYTHING, parameter_distance, script
from tasks.classification.decoding import read_image
from tasks.classification.reading import shards
from utils.errors import UnreadableSample, UsageError

NAMES = ["oak", "elm", "ash"]


def samples(numbers):
    """Large enough for a compressor to find something in them."""
    return [
        (noise(n, 16, ("JPEG", "PNG", "BMP")[n % 3]) + bytes(n % 2 * 99), n % 3) for n in numbers
    ]


def as_tar(file, pairs):
    members = {}
    for n, (image, label) in enumerate(pairs):
        members |= {f"a.b/{n}.v2.jpg": image, f"a.b/{n}.v2.cls": b"%d\n" % label}
        members |= {f"a.b/{n}.v2.json": b"{}", f"a.b/._{n}.v2.jpg": b"litter"}
    return write_tar(file.with_suffix(".tar"), members)


def as_parquet(file, pairs, names=NAMES, **options):
    images = [{"bytes": image, "path": None} for image, _ in pairs]
    columns = {"image": images, "label": [label for _, label in pairs]}
    return write_parquet(file.with_suffix(".parquet"), columns, names, row_group_size=4, **options)


def assert_holds(split, pairs):
    assert split.labels.tolist() == [label for _, label in pairs]
    for index in np.random.RandomState(0).permutation(len(pairs)):
        assert np.array_equal(split.read(index), read_image("", content=pairs[index][0]))


@pytest.mark.parametrize(
    "names",
    [
        ("train/0", "train/more/1", "val/0", "test/0"),
        ("data/train-9-of-2", "data/train-10-of-2", "data/validation-0-of-1", "data/test-0-of-1"),
    ],
    ids=["folders", "names"],
)
@pytest.mark.parametrize("form", ["tar", "snappy", "zstd", "none"])
def test_shards_hold_what_was_put_in(read_data, tmp_path, names, form):
    write = as_tar if form == "tar" else lambda *given: as_parquet(*given, compression=form)
    parts = [samples(range(9)), samples([9, 10, 9, 11]), samples(range(20, 26))]
    parts.append([(image, -1) for image, _ in samples(range(3))])
    for name, pairs in zip(names, parts, strict=True):
        write(tmp_path / name, pairs)
    data = read_data(tmp_path)
    assert data.classes == (["0", "1", "2"] if form == "tar" else NAMES)
    assert list(data.splits) == ["train", "val"] and not data.warnings
    assert_holds(pickle.loads(pickle.dumps(data.splits["train"])), parts[0] + parts[1])
    assert_holds(data.splits["val"], parts[2])


def test_an_index_is_made_once_and_again_after_a_change(read_data, tmp_path):
    as_tar(tmp_path / "a", [(noise(n), n % 12) for n in range(24)])
    data = read_data(tmp_path)
    assert data.classes == [str(n) for n in range(12)]
    assert "Indexing" in data.report and "Indexing" not in data.again().report
    as_tar(tmp_path / "a", samples(range(24)))
    changed = data.again()
    assert len(changed.classes) == 3
    assert changed.splits["train"].fingerprint() != data.splits["train"].fingerprint()


def test_uncompressed_parquet_is_read_by_offset(read_data, tmp_path, monkeypatch):
    pairs = samples(range(12))
    for split in ("train", "val"):
        as_parquet(tmp_path / split, pairs, compression="none", use_dictionary=split == "val")
    splits = read_data(tmp_path, "--task.overlap", "keep").splits
    monkeypatch.delattr(shards.parquet, "read_from_row_group")
    assert_holds(splits["train"], pairs)
    assert_holds(splits["val"], pairs)


def test_a_hubs_columns_work_as_a_tables_do(read_data, tmp_path):
    columns = {
        "img": [noise(n) for n in range(40)],
        "label": [[n % 3, 3][: 1 + n % 2] for n in range(40)],
    }
    columns["video"] = [f"v{n // 4}" for n in range(40)]
    write_parquet(tmp_path / "all.parquet", columns, ["crane", "b", "crane", "d"])
    with pytest.raises(UsageError, match=r"add --task\.label_separator ,"):
        read_data(tmp_path)
    cured = read_data(tmp_path, "--task.label_separator", ",")
    assert "--task.group_column video" in cured.report
    assert cured.classes == ["crane (0)", "b", "crane (2)", "d"]
    assert sum(split.count_by_class(4) for split in cured.splits.values()).tolist() == [
        14,
        13,
        13,
        20,
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tar: tar[:3000], "cut short"),
        (lambda tar: tar[: tar.index(b"a.b/3.v2.jpg")], "cut short or damaged"),
        (lambda tar: tar.replace(b"a.b/3.v2.jpg", b"a.b/?.v2.jpg"), "cut short or damaged"),
        (lambda tar: tar + tar, "cut short or damaged"),
        (gzip.compress, "decompress"),
    ],
)
def test_a_damaged_tar_is_refused(read_data, tmp_path, change, words):
    file = as_tar(tmp_path / "a", samples(range(9)))
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(UsageError, match=rf"a\.tar .*{words}"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"0.jpg": b"", "0.cls": b"1", "1.jpg": b""}, r"the sample 1 has no \.cls"),
        ({"0.cls": b"1"}, "the sample 0 has 0 images"),
        ({"0.jpg": b"", "0.png": b"", "0.cls": b"1"}, r"2 images.*--task\.path_column"),
        ({"0.jpg": b"", "0.txt": b"1"}, r"no \.cls files, but \['txt'\].*--task\.label_column"),
    ],
)
def test_an_incomplete_sample_is_named(read_data, tmp_path, members, words):
    with pytest.raises(UsageError, match=words):
        read_data(write_tar(tmp_path / "a.tar", members))


def test_other_parts_of_a_sample_can_be_named(read_data, tmp_path):
    parts = {"jpg": lambda n: b"", "png": noise, "txt": lambda n: NAMES[n % 3].encode()}
    write_tar(
        tmp_path / "a.tar", {f"{n}.{kind}": parts[kind](n) for n in range(9) for kind in parts}
    )
    data = read_data(tmp_path, "--task.path_column", "png", "--task.label_column", "txt")
    assert data.classes == sorted(NAMES) and data.splits["val"].read(0).shape == (8, 8, 3)


def test_what_does_not_belong_together_is_refused(read_data, tmp_path):
    as_parquet(tmp_path / "small/train-0", samples(range(6)))
    as_parquet(tmp_path / "large/train-0", samples(range(6)))
    with pytest.raises(UsageError, match="two data sets"):
        read_data(tmp_path)
    as_parquet(tmp_path / "small/train-1", samples(range(6)), names=NAMES[::-1])
    with pytest.raises(UsageError, match=r"train-1\.parquet names other classes"):
        read_data(tmp_path / "small")
    os.truncate(tmp_path / "large/train-0.parquet", 900)
    with pytest.raises(UsageError, match=r"cannot read .*train-0\.parquet"):
        read_data(tmp_path / "large")


def test_a_broken_image_and_a_missing_library_are_named(read_data, tmp_path, monkeypatch):
    as_tar(tmp_path / "tar/train", [(b"broken", 0), *samples(range(3))])
    as_tar(tmp_path / "tar/val", samples(range(3, 6)))
    with pytest.raises(UnreadableSample, match=r"train\.tar \(byte 512\)"):
        read_data(tmp_path / "tar").splits["train"].read(0)
    file = as_parquet(tmp_path / "hub/train", samples(range(6)))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UsageError, match="pip install pyarrow"):
        read_data(file.parent)


@pytest.fixture(scope="module")
def run_on_the_folder(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("folder") / "run"
    train(run, *EVERYTHING, "--steps", 8).expect()
    return run


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_shards_train_as_their_folder_does(
    train, resume, project, images, run, run_on_the_folder, tmp_path, form
):
    classes, data = ["blue", "green", "red"], tmp_path / "shards"
    for split in ("train", "val"):
        files = sorted(images.glob(f"{split}/*/*"))
        pairs = [(file.read_bytes(), classes.index(file.parent.name)) for file in files]
        for number, part in enumerate([pairs[:7], pairs[7:]]):
            file = data / f"{split}-{number}"
            as_tar(file, part) if form == "tar" else as_parquet(
                file, part, classes, compression="zstd"
            )
    flags = [*EVERYTHING, "--steps", 8, "--task.data", data, "--task.data_dir", tmp_path / "cache"]
    train(run, *flags, before=[in_update(6, send(SIGKILL))]).expect(-SIGKILL)
    resume(run, "--task.data", data.rename(tmp_path / "moved")).expect()
    assert parameter_distance(run, run_on_the_folder) == 0
    output = script(
        project,
        "evaluate.py",
        run,
        "--task.data_dir",
        tmp_path / "cache",
        "--task.data",
        tmp_path / "moved",
        ranks=2,
    )
    assert "the run's own data" in output.expect().output


def test_gnu_tar_with_links_and_the_cache(read_data, tmp_path):
    for n in range(12):
        (tmp_path / f"{'long' * 30}{n}.png").write_bytes(noise(n, 16))
        label = tmp_path / f"{'long' * 30}{n}.cls"
        label.write_text(str(n)) if n < 2 else label.hardlink_to(
            tmp_path / f"{'long' * 30}{n % 2}.cls"
        )
    names = sorted(file.name for file in tmp_path.iterdir())
    subprocess.run(["tar", "cf", "all.tar", *names], cwd=tmp_path, check=True)
    data = read_data(tmp_path / "all.tar")
    cached = data.again("--task.cache_side", 16)
    assert sum(data.sizes.values()) == 12 and not data.warnings and not cached.warnings
    numbers = {read_image("", content=noise(n, 16)).tobytes(): n for n in range(12)}
    for name, split in cached.splits.items():
        assert split.slots.any(1).all() and split.fingerprint() == data.splits[name].fingerprint()
        for index, label in enumerate(split.labels):
            assert np.array_equal(split.read(index), data.splits[name].read(index))
            assert numbers[split.read(index).tobytes()] % 2 == label


def test_keys_with_several_dots(read_data, tmp_path):
    members = {}
    for n in range(12):
        members |= {f"{n}.rgb.jpg": noise(n, kind="JPEG"), f"{n}.cls": b"%d" % (n % 2)}
    data = read_data(write_tar(tmp_path / "one/all.tar", members))
    assert sum(data.sizes.values()) == 12 and data.classes == ["0", "1"]
    members |= {f"{n}.depth.png": noise(50 + n, size=4) for n in range(12)}
    with pytest.raises(UsageError, match=r"--task\.path_column rgb\.jpg"):
        read_data(two := write_tar(tmp_path / "two/all.tar", members))
    for kind, side in [("rgb.jpg", 8), ("depth.png", 4)]:
        assert read_data(two, "--task.path_column", kind).splits["val"].read(0).shape[0] == side
