"""What is doubtful gets a warning, whose remedy gives the right result. What is clean gets none."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from support.data_sets import noise, put
from support.projects import TINY
from utils.errors import UsageError

COUNT = 240


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return put(tmp_path_factory.mktemp("pictures"), [f"{n}.png" for n in range(COUNT)])


@pytest.fixture
def read_columns(read_data, pictures, tmp_path):
    """Each column is a function of the row's number."""

    def read_columns(*flags, label=lambda n: "ab"[n // 3 % 2], shuffle=False, **columns):
        random.seed(0)
        cells = [[f'"{cell(n)}"' for cell in (label, *columns.values())] for n in range(COUNT)]
        ids = random.sample(range(COUNT), COUNT) if shuffle else range(COUNT)
        rows = [f"{ids[n]}.png,{','.join(cells[n])}" for n in ids]
        put(tmp_path, {"t.csv": [",".join(["file", "label", *columns]), *rows]})
        data = read_data(tmp_path / "t.csv", "--task.image_dir", pictures, *flags)
        data.row_of = {str(image): row for row, image in enumerate(ids)}
        return data

    return read_columns


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("x", lambda n: "train" if n % 5 else "valid"),
        ("x", lambda n: "Training" if n % 5 else "PublicVal"),
        ("is_valid", lambda n: n % 5 == 0),
        ("isTrainingImage", lambda n: int(n % 5 > 0)),
        ("x", lambda n: int(n % 5 == 0)),
    ],
)
def test_a_column_that_looks_like_a_split(read_columns, name, cell):
    data = read_columns(**{name: cell})
    cured = data.follow_the_advice(f"column {name!r} looks like a split")
    assert set(cured.labels("val")) == {str(n) for n in range(0, COUNT, 5)}
    assert not data.again("--task.split_column", "none").warnings


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (lambda n: f"L_{n // 3}", {}),
        (lambda n: f"L_{n // 3}" if n < 150 else "", {}),
        (lambda n: n // 3 * 7, {"shuffle": True}),
        (lambda n: n // 12, {"label": lambda n: "ab"[n % 2]}),
        (lambda n: f"p{n % 11:03}", {"shuffle": True}),
    ],
    ids=["ids", "some blank", "numbers of one class", "neighbours", "few and large"],
)
def test_a_column_that_looks_like_a_group(read_columns, cell, options):
    data = read_columns(x=cell, **options)
    cured = data.follow_the_advice("column 'x' looks like a group")
    train, val = ({cell(data.row_of[key]) for key in cured.labels(s)} for s in ("train", "val"))
    assert val and train & val <= {""}
    assert not data.again("--task.group_column", "none").warnings


def test_ordinary_columns_get_no_warning(read_columns):
    data = read_columns(
        label=lambda n: f"kind {n % 12}",
        age=lambda n: random.randint(20, 80),
        sex=lambda n: random.choice("MF"),
        is_male=lambda n: random.random() < 0.5,
        site=lambda n: random.choice("abcdefghijklm") * 3,
        size=lambda n: f"{random.randint(1, 12) * 64}x480",
        weight=lambda n: round(random.random(), 2),
        kind_id=lambda n: f"n{n % 12:04}",
        url=lambda n: f"photo{n}",
    )
    assert not data.warnings and "unused: age, sex, is_male" in data.report


def tags_of(n):
    return [
        tag for bit, tag in enumerate(["fog", "field", "lake", "track"]) if n % 15 + 1 >> bit & 1
    ]


@pytest.mark.parametrize("separator", [" ", "|", "; ", ","])
def test_labels_that_look_like_tags(read_columns, separator):
    cured = read_columns(label=lambda n: separator.join(tags_of(n))).follow_the_advice(
        "several tags"
    )
    assert cured.labels() == {str(n): set(tags_of(n)) for n in range(COUNT)}


@pytest.mark.parametrize(
    "value", [lambda n: 6 + n % 40 * 5, lambda n: 18 + n % 60, lambda n: n % 50 / 8]
)
def test_labels_that_look_like_a_measurement(read_columns, value):
    data = read_columns(label=value)
    cured = data.follow_the_advice("'label' look like a measured number")
    by_value = sorted(cured.labels().items(), key=lambda pair: value(int(pair[0])))
    places = [cured.classes.index(name) for _, name in by_value]
    assert places == sorted(places) and len(cured.classes) == 3
    assert not data.again("--task.label_pattern", ".+").warnings


@pytest.mark.parametrize("form", ["{} {} 4 90 90", "{}: seen on day {}", "{}_{}"])
def test_labels_with_more_text(read_columns, form):
    names = ["n01", "n02", "n03"]
    data = read_columns(label=lambda n: form.format(names[n % 3], n % 201))
    assert data.follow_the_advice("more text").labels() == {
        str(n): names[n % 3] for n in range(COUNT)
    }


@pytest.mark.parametrize(
    "label",
    [
        lambda n: n % 40,
        lambda n: n % 40 + 1,
        lambda n: f"{n % 40 * 3:03}",
        lambda n: (n % 30) ** 3,
        lambda n: f"{'AKQJT'[n % 5]} of {['clubs', 'hearts', 'spades'][n % 3]}",
        lambda n: ["dog", "hot dog", "tench, Tinca tinca", "golden retriever"][n % 4],
    ],
)
def test_ordinary_labels_get_no_warning(read_columns, label):
    assert not read_columns(label=label).warnings


def test_one_of_several_class_columns_as_the_label(read_columns):
    columns = {"elm": lambda n: int(n % 3 == 1), "ash": lambda n: int(n % 3 == 2)}
    (warning,) = read_columns(label=lambda n: int(n % 3 == 0), **columns).warnings
    assert warning.endswith("--task.label_columns label,elm,ash.")
    cured = read_columns(
        "--task.label_columns", "label,elm,ash", label=lambda n: int(n % 3 == 0), **columns
    )
    assert cured.labels()["4"] == {"elm"} and not cured.warnings


def test_two_spellings_of_a_label(read_columns):
    data = read_columns(label=lambda n: ["cat", "Cat", "dog"][n % 3])
    assert data.again("--task.label_map", "{cat: Cat}").classes == ["Cat", "dog"]
    assert "--task.label_map '{cat: Cat}'" in data.warnings[0]


TRAIN = {f"t{n}": "ab"[n % 2] for n in range(12)}
VAL = {f"v{n}": "ab"[n % 2] for n in range(6)}


def paths(pattern, labels):
    return dict.fromkeys(pattern.format(id=key, label=label) for key, label in labels.items())


def rows(labels, prefix=""):
    return ["id,label", *(f"{prefix}{key},{label}" for key, label in labels.items())]


@pytest.mark.parametrize(
    ("data", "unused", "files"),
    [
        (
            "train_0.csv",
            "val_0.csv",
            paths("images/{id}.png", TRAIN | VAL)
            | {"train_0.csv": rows(TRAIN), "val_0.csv": rows(VAL), "val_1.csv": rows(TRAIN)},
        ),
        (
            "seg_train",
            "seg_test",
            paths("seg_train/{label}/{id}.png", TRAIN) | paths("seg_test/{label}/{id}.png", VAL),
        ),
        (
            "images",
            "test.txt",
            paths("images/{label}/{id}.png", TRAIN | VAL)
            | {"meta/test.txt": [f"{v}/{k}" for k, v in VAL.items()]},
        ),
        (
            "all.csv",
            "val",
            paths("train/{id}.png", TRAIN)
            | paths("val/{id}.png", VAL)
            | {"all.csv": rows(TRAIN | VAL)},
        ),
        (
            "seg_train/seg_train",
            "seg_test",
            paths("seg_train/seg_train/{label}/{id}.png", TRAIN)
            | paths("seg_test/seg_test/{label}/{id}.png", VAL),
        ),
    ],
    ids=["table", "folder", "list", "folder within the table", "unpacked twice"],
)
def test_an_official_split_beside_the_data(read_data, tmp_path, data, unused, files):
    cured = read_data(put(tmp_path, files) / data).follow_the_advice(
        f"{unused} looks like an official"
    )
    assert (cured.labels("train"), cured.labels("val")) == (TRAIN, VAL)


TEST = {f"x{n}": "ab"[n % 2] for n in range(4)}


def assert_official_splits(data):
    assert [data.labels(split) for split in ("train", "val", "test")] == [TRAIN, VAL, TEST]
    assert not data.warnings


def test_a_test_list_beside_the_validation_list(read_data, tmp_path):
    files = paths("images/{label}/{id}.png", TRAIN | VAL | TEST)
    for name, labels in {"val1": VAL, "test1": TEST, "test2": VAL}.items():
        files[f"labels/{name}.txt"] = [f"{label}/{key}.png" for key, label in labels.items()]
    data = read_data(put(tmp_path, files) / "images")
    assert len(data.warnings) == 2 and "val1.txt looks like" in data.warnings[0]
    with_val = data.again(*data.warnings[0].split()[-2:])
    assert_official_splits(with_val.follow_the_advice("test1.txt looks like an official"))


def test_a_bare_list_beside_a_table_whose_label_is_named(read_data, tmp_path):
    table = ["id,finding,age", *(f"{key},{label},50" for key, label in (TRAIN | VAL).items())]
    files = paths("images/{id}.png", TRAIN | VAL) | {"t.csv": table, "test_list.txt": list(VAL)}
    data = read_data(put(tmp_path, files) / "t.csv", "--task.label_column", "finding")
    assert data.follow_the_advice("test_list.txt looks like").labels("val") == VAL


def test_a_split_in_a_table_of_its_own(read_data, tmp_path):
    parts = [f"{key}.png,{n}" for n, split in enumerate([TRAIN, VAL, TEST]) for key in split]
    files = {"t.csv": rows(TRAIN | VAL | TEST), "partition.csv": ["image_id,partition", *parts]}
    data = read_data(put(tmp_path, files | paths("i/{id}.png", TRAIN | VAL | TEST)) / "t.csv")
    (warning,) = data.warnings
    assert "partition.csv looks, by its name, like an official split" in warning
    flags = ["--task.split_map", "{0: train, 1: val, 2: test}"]
    flags += [f"--task.{split}_data={tmp_path}/partition.csv" for split in ("val", "test")]
    assert_official_splits(data.again(*flags))


@pytest.mark.parametrize("name", ["train_test_split.txt", "test_list.mat"])
def test_a_split_that_cannot_be_read(read_data, tmp_path, name):
    put(tmp_path, paths("images/{label}/{id}.png", TRAIN) | {name: ["1 0", "2 1"]})
    data = read_data(tmp_path / "images")
    assert f"{name} looks, by its name, like an official split" in data.warnings[0]
    assert not data.again("--task.split_column", "none").warnings


def test_a_split_whose_images_lie_outside_the_image_dir(read_data, tmp_path):
    files = paths("large/{id}.png", TRAIN) | paths("val_large/{id}.png", VAL)
    put(tmp_path, files | {"p_train.csv": rows(TRAIN), "p_val.csv": rows(VAL)})
    data = read_data(tmp_path / "p_train.csv", "--task.image_dir", tmp_path / "large")
    assert data.follow_the_advice("p_val.csv looks like").labels("val") == VAL


def test_folders_that_are_only_the_parts_of_a_download(read_data, tmp_path):
    files = {f"images_part_{n // 6}/{key}.png": None for n, key in enumerate(TRAIN)}
    table = ["id,dx,age", *(f"{key},{label},50" for key, label in TRAIN.items())]
    data = read_data(put(tmp_path, files | {"metadata.csv": table}))
    (warning,) = data.warnings
    assert "metadata.csv is unused" in warning and "(dx, age)" in warning
    cured = data.again("--task.label_column", "dx")
    assert cured.labels() == TRAIN and not cured.warnings


def test_a_field_that_the_first_line_lacks(read_data, tmp_path):
    lines = [f'{{"file": "{key}.png", "label": "{label}"}}' for key, label in TRAIN.items()]
    put(tmp_path, paths("{id}.png", TRAIN | VAL) | {"t.jsonl": ['{"file": "v0.png"}', *lines]})
    with pytest.raises(UsageError, match="line 1: the label is empty"):
        read_data(tmp_path / "t.jsonl")


def test_a_column_setting_is_never_ignored_in_silence(read_data, tmp_path):
    put(tmp_path, paths("{label}/{id}.png", TRAIN))
    (warning,) = read_data(tmp_path, "--task.label_column", "y").warnings
    assert warning.startswith("Ignoring task.label_column")


@pytest.mark.parametrize("form", [str, lambda marks: " ".join(map(str, marks))])
def test_labels_with_a_mark_for_each_tag(read_columns, form):
    marks = [[n % 15 >> bit & 1 for bit in range(4)] for n in range(COUNT)]
    data = read_columns("--task.label_separator", "space", label=lambda n: form(marks[n]))
    assert data.classes == ["0", "1", "2", "3"]
    assert data.labels() == {str(n): set(map(str, np.flatnonzero(marks[n]))) for n in range(COUNT)}


def test_a_competitions_test_files_are_no_split(read_data, tmp_path):
    files = (
        paths("train/{id}.png", TRAIN) | paths("test/{id}.png", VAL) | {"train.csv": rows(TRAIN)}
    )
    files |= {"test.csv": ["id", *VAL], "sample_submission.csv": rows(dict.fromkeys(VAL, "a"))}
    data = read_data(put(tmp_path, files) / "train.csv")
    assert (
        not data.warnings and "Unused there: sample_submission.csv, test/, test.csv" in data.report
    )
    assert not read_data(tmp_path).warnings


def mask(number, kind="PNG"):
    pixels = np.zeros((64, 64), np.uint8)
    pixels[8:40, 8 : 16 + number] = 255
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "its_mask"),
    [
        ("{0}/{0} ({1}).png", "{0}/{0} ({1})_mask.png"),
        ("{0}/images/{0}-{1}.png", "{0}/masks/{0}-{1}.png"),
        ("{0}/{1}.jpg", "{0}/{1}.png"),
    ],
)
def test_masks_among_the_images(read_data, tmp_path, image, its_mask):
    pairs = [(label, n) for label in ("round", "flat") for n in range(10)]
    put(tmp_path, {image.format(*pair): noise(pair[1]) for pair in pairs})
    data = read_data(put(tmp_path, {its_mask.format(*pair): mask(pair[1]) for pair in pairs}))
    assert "20 of the 40 images look like masks" in data.warnings[-1]
    flag = data.warnings[-1].split()[-4].replace("'", "")
    names = {name for split in data.again(flag).splits.values() for name in split.names()}
    assert names == {image.format(*pair) for pair in pairs} and not data.again(flag).warnings


def test_ids_that_lead_to_the_masks(read_data, tmp_path):
    files = {f"notes/trimaps/{key}.png": mask(n) for n, key in enumerate(TRAIN)}
    put(tmp_path, files | paths("images/{id}.jpg", TRAIN) | {"notes/t.csv": rows(TRAIN)})
    cured = read_data(tmp_path / "notes/t.csv").follow_the_advice("look like masks")
    assert cured.labels() == TRAIN and cured.splits["train"].root == tmp_path / "images"


def test_a_class_of_drawings_is_no_set_of_masks(read_data, tmp_path):
    files = {f"sketch/{n}.png": mask(n) for n in range(9)} | {
        f"photo/{n}.png": None for n in range(9)
    }
    assert not read_data(put(tmp_path, files)).warnings


def test_the_report_is_kept_with_the_run(train, resume, run, tmp_path):
    lines = ["lesion,id,dx,age", *(f"L_{n // 2},{n},{'ab'[n // 2 % 2]},50" for n in range(40))]
    put(
        tmp_path / "set",
        {"t.csv": lines, "notes/a.txt": b"", **paths("pics/{id}.png", dict.fromkeys(range(43)))},
    )
    flags = [
        *TINY,
        "--task.data",
        tmp_path / "set/t.csv",
        "--task.label_column",
        "dx",
        "--steps",
        1,
    ]
    checked = train(run, *flags, "--check").expect().output
    assert "No problems found, but read the warnings" in checked
    train(run, *flags, "--logger_rank", 1, "--quiet", ranks=2).expect()
    report = (run / "data_report.txt").read_text()
    for said in [
        "Columns of t.csv: 'id' for the path, 'dx' for the label; unused: lesion, age",
        "Unused there: 3 image(s) that no row lists, notes/",
        "the unused column 'lesion' looks like a group, and 4 of the 4 validation images",
        "Validation: 10% of each class",
        "Images in train/val: a 18/2, b 18/2",
        ".png (8 x 8, colour) is 'b'",
    ]:
        assert report.count(said) == 1 and checked.count(said) == 1, report
    resume(run, "--steps", 2, "--logger_rank", 0).expect()
    assert (run / "data_report.txt").read_text() == report
