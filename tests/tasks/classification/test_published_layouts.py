"""Data sets as they are published give the right images, labels and splits, with no warning."""

import json

import pytest

from support.data_sets import put, write_parquet
from utils.errors import UsageError

TRAIN = {f"t{n}": ("oak", "elm", "ash")[n % 3] for n in range(12)}
VAL = {f"v{n}": ("oak", "elm", "ash")[n % 3] for n in range(6)}
BOTH = TRAIN | VAL


def images(pattern, labels):
    return {pattern.format(id=key, label=label, n=len(key)): None for key, label in labels.items()}


def table(header, pattern, labels):
    one_hot = {
        name: ", ".join(str(int(name == c)) for c in ("oak", "elm", "ash"))
        for name in TRAIN.values()
    }
    rows = [
        pattern.format(id=k, label=v, one_hot=one_hot[v], is_val=k in VAL)
        for k, v in labels.items()
    ]
    return [header, *rows] if header else rows


def per_split(header, pattern, names=("train.csv", "val.csv")):
    return {
        name: table(header, pattern, labels)
        for name, labels in zip(names, (TRAIN, VAL), strict=True)
    }


IN_ONE_FOLDER = images("images/{id}.jpg", BOTH)
IN_SPLIT_FOLDERS = images("train/{id}.jpg", TRAIN) | images("valid/{id}.jpg", VAL)
LAYOUTS = {
    "a table for each split": IN_ONE_FOLDER | per_split("Filename,Label", "{id}.jpg,{label}"),
    "tables in a folder of their own": IN_ONE_FOLDER
    | per_split("id,label", "{id},{label}", ("meta/TrainLabels.csv", "meta/val_labels.csv")),
    "folders that are no classes": images("train_images/{id}.jpg", TRAIN)
    | images("val_images/{id}.jpg", VAL)
    | per_split("id,label", "{id},{label}")
    | {"train_log.csv": ["id,loss", "1,0.5"]},
    "a column for each class, in the splits' folders": IN_SPLIT_FOLDERS
    | per_split("filename, oak, elm, ash", "{id}.jpg, {one_hot}", ("train/_c.csv", "valid/_c.csv")),
    "lists of path and label": IN_ONE_FOLDER
    | per_split("", "images/{id}.jpg {label}", ("train.txt", "val.txt")),
    "lists of paths alone": images("images/{label}/{id}.jpg", BOTH)
    | per_split("", "{label}/{id}", ("meta/train.txt", "meta/val.txt")),
    "ids in parts and at any depth": images("part_{n}/x/y/{label}/{id}.jpg", BOTH)
    | per_split("image_id,dx", "{id},{label}"),
    "paths of another machine": IN_ONE_FOLDER
    | per_split("path,label", "/home/someone/set/images/{id}.jpg,{label}"),
    "one table with a split column": IN_ONE_FOLDER
    | {
        "all.csv": ["id,label,split"]
        + [f"{k},{v},{'val' if k in VAL else 'train'}" for k, v in BOTH.items()]
    },
    "class folders, a table for val, and a bare test": images(
        "train/{label}/images/{id}.JPEG", TRAIN
    )
    | images("val/images/{id}.JPEG", VAL)
    | images("test/images/x{id}.JPEG", VAL)
    | {"val/val_annotations.txt": table("", "{id}.JPEG\t{label}\t0\t1\t9\t9", VAL)}
    | {"train/oak/oak_boxes.txt": ["t0.JPEG\t1\t2\t3\t4"], "words.txt": ["oak\tan oak"]},
    "a test table without labels": IN_ONE_FOLDER
    | images("images/x{id}.jpg", VAL)
    | per_split("id,label", "{id},{label}")
    | {"test.csv": table("id,site", "x{id},{label}s", VAL)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_is_read_as_it_is(read_data, tmp_path, layout):
    data = read_data(put(tmp_path, LAYOUTS[layout]))
    assert (data.labels("train"), data.labels("val")) == (TRAIN, VAL)
    assert list(data.splits) == ["train", "val"] and not data.warnings
    assert ("Passing over" in data.report) == ("test" in layout)


def test_parquet_tables(read_data, tmp_path):
    put(tmp_path, IN_ONE_FOLDER)
    names = ["oak", "elm", "ash"]
    write_parquet(tmp_path / "val.parquet", {"id": [*VAL], "label": [*VAL.values()]})
    numbers = [names.index(label) for label in TRAIN.values()]
    write_parquet(tmp_path / "train.parquet", {"id": [*TRAIN], "label": numbers}, names)
    data = read_data(tmp_path)
    assert (data.classes, data.labels("train"), data.labels("val")) == (names, TRAIN, VAL)


@pytest.mark.parametrize(
    ("files", "val_data"),
    [
        (images("elsewhere/{label}/{id}.jpg", VAL), "elsewhere"),
        (
            images("more/{id}.jpg", VAL) | {"more/x.csv": table("id,label", "{id},{label}", VAL)},
            "more",
        ),
        (images("more/{id}.jpg", VAL) | {"x.txt": table("", "{id}.jpg {label}", VAL)}, "x.txt"),
    ],
)
def test_val_data_may_be_a_folder_or_a_table(read_data, tmp_path, files, val_data):
    put(tmp_path, images("photos/{label}/{id}.jpg", TRAIN) | files)
    data = read_data(tmp_path / "photos", "--task.val_data", tmp_path / val_data)
    assert (data.labels("train"), data.labels("val")) == (TRAIN, VAL) and not data.warnings


def test_training_leaves_out_what_validation_lists(read_data, tmp_path):
    files = {
        "all.csv": table("id,label", "{id},{label}", BOTH),
        "few.txt": table("", "{id}.jpg", VAL),
    }
    put(tmp_path, IN_ONE_FOLDER | files)
    data = read_data(tmp_path / "all.csv", "--task.val_data", tmp_path / "few.txt")
    assert (data.labels("train"), data.labels("val")) == (TRAIN, VAL)
    with pytest.raises(UsageError, match="none is left to train on"):
        data.again("--task.val_data", tmp_path / "all.csv")


def test_ids_that_recur_are_told_apart_by_their_class_or_refused(read_data, tmp_path):
    put(tmp_path, [f"{label}/{n}.jpg" for label in "ab" for n in range(4)])
    put(tmp_path, {"t.csv": ["id,label", "0,a", "1,a", "2,b", "3,b"]})
    splits = read_data(tmp_path / "t.csv").splits.values()
    assert sorted(n for s in splits for n in s.names()) == [
        "a/0.jpg",
        "a/1.jpg",
        "b/2.jpg",
        "b/3.jpg",
    ]
    put(tmp_path, {"t.csv": ["id,label", "0,x", "1,x", "2,y", "3,y"]})
    with pytest.raises(UsageError, match=r"in a/ or those in b/\. Set --task\.image_dir"):
        read_data(tmp_path / "t.csv")


def test_a_missing_training_image_is_not_taken_from_the_test_folder(read_data, tmp_path):
    put(tmp_path, ["train/0.jpg", "train/1.jpg", "train/2.jpg", "test/0.jpg", "test/3.jpg"])
    put(tmp_path, {"train.csv": ["id,label", "0,x", "1,x", "2,y", "3,y"]})
    with pytest.raises(UsageError, match=r"train\.csv"):
        read_data(tmp_path / "train.csv")


def test_a_validation_folder_without_labels_names_a_way_on(read_data, tmp_path):
    put(tmp_path, images("train/{label}/{id}.jpg", TRAIN) | images("val/{id}.jpg", VAL))
    with pytest.raises(UsageError, match=r"val has no images in class folders.*val_fraction 0\.1"):
        read_data(tmp_path)
    assert read_data(tmp_path, "--task.val_fraction", 0.1).labels() == TRAIN


def test_several_tables_for_a_split_are_not_guessed_at(read_data, tmp_path):
    folds = {f"train_{n}.csv": table("id,label", "{id},{label}", TRAIN) for n in range(2)}
    with pytest.raises(UsageError, match=r"train_0\.csv and train_1\.csv"):
        read_data(put(tmp_path, IN_ONE_FOLDER | folds))


def test_the_layout_can_be_named(read_data, tmp_path):
    files = images("train/part{n}/{id}.jpg", TRAIN) | {
        "train.csv": table("id,label", "{id},{label}", TRAIN)
    }
    stop = read_data.stops(put(tmp_path, files), says="other labels")
    assert stop.follow().labels() == TRAIN and stop.as_it_is().classes == ["part2", "part3"]
    assert read_data(tmp_path, "--task.layout", "tables").labels() == TRAIN


def test_an_encoding_and_a_delimiter_can_be_named(read_data, tmp_path):
    rows = [f"{n} {label}" for n, label in enumerate(["дуб, лист", "вяз, кора"] * 2)]
    put(
        tmp_path,
        {"t.txt": "\n".join(rows).encode("cp1251"), **images("{id}.jpg", dict.fromkeys("0123"))},
    )
    stop = read_data.stops(tmp_path / "t.txt", "--task.delimiter", "space", says="is not Unicode")
    assert stop.follow("cp1251").classes == ["вяз, кора", "дуб, лист"]


TAGS = {
    f"t{n}": {tag for bit, tag in enumerate(["fog", "a lake", "road"]) if n >> bit & 1}
    for n in range(24)
}
MARKS = {
    key: ",".join(str(int(t in tags)) for t in ["fog", "a lake", "road"])
    for key, tags in TAGS.items()
}


@pytest.mark.parametrize(
    ("name", "lines", "flags"),
    [
        (
            "t.csv",
            ["id,tags", *(f"{k},{' | '.join(v)}" for k, v in TAGS.items())],
            ["label_separator", "|"],
        ),
        (
            "t.csv",
            ["id,tags", *(f'{k},"{sorted(v)}"' for k, v in TAGS.items())],
            ["label_separator", ","],
        ),
        (
            "t.jsonl",
            [json.dumps({"id": k, "labels": [*v]}) for k, v in TAGS.items()],
            ["label_separator", ","],
        ),
        ("t.csv", ["id,fog,a lake,road", *map(",".join, MARKS.items())], ["label_columns", "all"]),
        (
            "t.csv",
            [
                "id,fog,a lake,road,age",
                *(f"{k},{v.replace('0', '-1')},70" for k, v in MARKS.items()),
            ],
            ["label_columns", "fog,a lake,road", "--task.label_map", "{-1: 0}"],
        ),
    ],
)
def test_tags(read_data, tmp_path, name, lines, flags):
    put(tmp_path, images("{id}.png", TAGS) | {name: lines})
    data = read_data(tmp_path / name, f"--task.{flags[0]}", *flags[1:])
    assert data.labels() == TAGS and not data.warnings
    assert all(split.labels.any(0).all() for split in data.splits.values())


def test_a_cell_that_is_not_0_or_1_is_named(read_data, tmp_path):
    put(tmp_path, {"a.png": None, "b.png": None, "t.csv": ["id,x,y", "a,1,", "b,-1.0,1"]})
    with pytest.raises(UsageError, match=r"line 3: 'x' holds '-1\.0'.*label_map '\{-1\.0: 0\}'"):
        read_data(tmp_path / "t.csv", "--task.label_columns", "all")
    with pytest.raises(UsageError, match=r"unknown column of .*'z'"):
        read_data(tmp_path / "t.csv", "--task.label_columns", "x,z")
