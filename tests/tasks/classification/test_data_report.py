"""A safe reading is taken. A guess stops the run, with flags that work. Clean data starts."""

import io
import random
from functools import partial

import numpy as np
import pytest
from PIL import Image

from support.data_sets import put
from support.projects import TINY
from utils.errors import UsageError

COUNT = 240


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return put(tmp_path_factory.mktemp("pictures"), [f"{n}.png" for n in range(COUNT)])


@pytest.fixture
def read_columns(read_data, pictures, tmp_path):
    """Each column is a function of the row's number."""

    def read_columns(*flags, label=lambda n: "ab"[n // 3 % 2], shuffle=False, says=None, **columns):
        random.seed(0)
        cells = [[f'"{cell(n)}"' for cell in (label, *columns.values())] for n in range(COUNT)]
        ids = random.sample(range(COUNT), COUNT) if shuffle else range(COUNT)
        rows = [f"{ids[n]}.png,{','.join(cells[n])}" for n in ids]
        put(tmp_path, {"t.csv": [",".join(["file", "label", *columns]), *rows]})
        read = partial(read_data.stops, says=says) if says else read_data
        data = read(tmp_path / "t.csv", "--task.image_dir", pictures, *flags)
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
    ],
)
def test_a_column_that_says_the_split_is_taken(read_columns, name, cell):
    data, fifths = read_columns(**{name: cell}), {str(n) for n in range(0, COUNT, 5)}
    assert set(data.labels("val")) == fifths and f"--task.split_column {name}" in data.report
    assert set(data.again("--task.split_column", "none").labels("val")) != fifths


def test_a_split_column_whose_values_say_nothing(read_columns):
    stop = read_columns(holdout=lambda n: int(n % 5 == 0), says="'holdout' looks like a split")
    assert set(stop.follow().labels("val")) == {str(n) for n in range(0, COUNT, 5)}
    assert stop.as_it_is().sizes["val"] < COUNT / 5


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
def test_a_column_that_looks_like_a_group_is_taken(read_columns, cell, options):
    def shared(reading):
        train, val = ({cell(data.row_of[k]) for k in reading.labels(s)} for s in ("train", "val"))
        return train & val - {""}

    data = read_columns(x=cell, **options)
    assert not shared(data) and shared(data.again("--task.group_column", "none"))


def test_of_several_groups_the_largest_is_taken_if_it_holds_the_others(read_columns):
    data = read_columns(lesion=lambda n: f"L{n // 3}", person=lambda n: f"P{n // 12}")
    assert "Taking --task.group_column person" in data.report
    stop = read_columns(lesion=lambda n: f"L{n // 3}", lab=lambda n: f"B{n % 9}", says="a group")
    assert "in whole groups" in stop.follow("lesion").report


def test_a_group_that_the_datas_own_split_cuts(read_columns):
    columns = {"lesion": lambda n: f"L{n // 3}", "split": lambda n: "train" if n % 5 else "val"}
    stop = read_columns(**columns, says="48 of the 48 val images share theirs")
    train, val = ({int(k) // 3 for k in stop.follow().labels(s)} for s in ("train", "val"))
    assert not train & val and stop.as_it_is().sizes["val"] == 48


@pytest.mark.parametrize(
    "path",
    ["{label}/patient{group:05}/study{n}/front", "{label}/P{group}_{n}", "{label}/x-{group}-{n}"],
)
def test_a_group_that_only_the_paths_tell(read_data, tmp_path, path):
    names = [path.format(label="ab"[n // 4 % 2], group=n // 4, n=n % 4) for n in range(120)]
    data = read_data(put(tmp_path, [f"{name}.png" for name in names]))
    train, val = (
        {names.index(name[:-4]) // 4 for name in data.splits[s].names()} for s in ("train", "val")
    )
    assert val and not train & val


def test_a_split_that_only_the_paths_tell(read_data, tmp_path):
    files = paths("{label}/Training/{id}.png", TRAIN) | paths("{label}/val/{id}.png", VAL)
    data = read_data(put(tmp_path, files))
    assert (data.labels("train"), data.labels("val")) == (TRAIN, VAL)
    with pytest.raises(UsageError, match="unknown part of the paths"):
        data.again("--task.group_column", "folder_3")


def test_a_folder_one_level_too_high(read_data, tmp_path):
    files = paths("seg_train/{label}/{id}.png", TRAIN) | paths("seg_test/{label}/{id}.png", TEST)
    stop = read_data.stops(put(tmp_path, files), says="such as seg_test count as the classes")
    assert (stop.follow().labels("train", "val"), stop.follow().labels("test")) == (TRAIN, TEST)
    assert stop.as_it_is().classes == ["seg_test", "seg_train"]


CLEAN = {
    "numbers that begin anew": "{label}/{n}",
    "a camera's names": "{label}/IMG_{all:04}",
    "the class in the name": "{label}/{label}.{n}",
    "dates": "{label}/2024-05-{n:02} 10.15.{all}",
    "batches": "{label}/batch{batch}/{n}",
    "years": "{label}/202{batch}/{n}",
    "one folder below": "{label}/images/{all}",
    "finer kinds": "{label}/{label}{label}_{batch}x/{n}",
    "own splits": "{split}/{label}/img_{n}_0",
    "a class called train": "{vehicle}/{n}",
}


@pytest.mark.parametrize("shape", CLEAN)
def test_clean_folders_start_with_all_their_images(read_data, tmp_path, shape):
    names = [
        CLEAN[shape].format(
            label="abc"[n % 3],
            vehicle=["train", "test tube", "bus"][n % 3],
            split="val" if n > 71 else "train",
            n=n // 3,
            all=n,
            batch=n // 30,
        )
        for n in range(90)
    ]
    notes = {"README.md": ["Hello"], "LICENSE.txt": ["Free"], "classes.txt": ["a", "b", "c"]}
    data = read_data(put(tmp_path, dict.fromkeys(f"{name}.png" for name in names) | notes))
    assert sum(data.sizes.values()) == 90 and 3 <= data.sizes["val"] <= 30
    assert len(data.classes) == 3 and not data.warnings


def test_ordinary_columns_are_left_alone(read_columns):
    data = read_columns(
        label=lambda n: f"kind {n % 12}",
        age=lambda n: random.randint(20, 80),
        sex=lambda n: random.choice("MF"),
        is_male=lambda n: random.random() < 0.5,
        has_hair=lambda n: int(random.random() < 0.2),
        site=lambda n: random.choice("abcdefghijklm") * 3,
        size=lambda n: f"{random.randint(1, 12) * 64}x480",
        weight=lambda n: round(random.random(), 2),
        kind_id=lambda n: f"n{n % 12:04}",
        url=lambda n: f"photo{n}",
    )
    assert "Taking" not in data.report and "unused: age, sex, is_male" in data.report


def tags_of(n):
    return [
        tag for bit, tag in enumerate(["fog", "field", "lake", "track"]) if n % 15 + 1 >> bit & 1
    ]


@pytest.mark.parametrize("separator", [" ", "|", "; ", ","])
def test_labels_that_look_like_tags(read_columns, separator):
    stop = read_columns(
        label=lambda n: separator.join(tags_of(n)), says="look like multi-label data"
    )
    cured = stop.follow()
    assert len(stop.as_it_is().classes) == 15
    assert cured.labels() == {str(n): set(tags_of(n)) for n in range(COUNT)}


@pytest.mark.parametrize(
    "value", [lambda n: 6 + n % 40 * 5, lambda n: 18 + n % 60, lambda n: n % 50 / 8]
)
def test_labels_that_look_like_a_measurement(read_columns, value):
    data = read_columns(label=value, says="'label' look like a measured number")
    cured = data.follow()
    by_value = sorted(cured.labels().items(), key=lambda pair: value(int(pair[0])))
    places = [cured.classes.index(name) for _, name in by_value]
    assert places == sorted(places) and len(cured.classes) == 3
    assert data.again("--task.label_pattern", ".+").classes == data.as_it_is().classes


@pytest.mark.parametrize("form", ["{} {} 4 90 90", "{}: seen on day {}", "{}_{}"])
def test_labels_with_more_text(read_columns, form):
    names = ["n01", "n02", "n03"]
    data = read_columns(label=lambda n: form.format(names[n % 3], n % 201), says="more text")
    assert data.follow().labels() == {str(n): names[n % 3] for n in range(COUNT)}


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
def test_ordinary_labels_start(read_columns, label):
    assert len(read_columns(label=label).classes) == len({label(n) for n in range(COUNT)})


def test_two_spellings_of_a_label(read_columns):
    stop = read_columns(label=lambda n: ["cat", "Cat", "Cat", "dog"][n % 4], says="spellings")
    assert stop.follow().classes == ["Cat", "dog"]
    assert len(read_columns(label=lambda n: "aAb"[n % 3]).classes) == 3


def test_columns_of_votes(read_data, pictures, tmp_path):
    lines = [f"{n}.png,{n % 3 * 2},1.5,{n % 2 * 3}" for n in range(60)]
    put(tmp_path, {"t.csv": ["file,calm,glad,cross", *lines]})
    flags = ["--task.image_dir", pictures, "--task.label_columns", "all"]
    stop = read_data.stops(tmp_path / "t.csv", *flags, says=r"add --task\.most_votes true")
    winners = ["glad", "cross", "calm", "cross", "calm", "calm"]
    labels = stop.again("--task.most_votes", "true").labels()
    assert labels == {str(n): winners[n % 6] for n in range(60)}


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
            "seg_val",
            paths("seg_train/{label}/{id}.png", TRAIN) | paths("seg_val/{label}/{id}.png", VAL),
        ),
        (
            "images",
            "val.txt",
            paths("images/{label}/{id}.png", TRAIN | VAL)
            | {"meta/val.txt": [f"{v}/{k}" for k, v in VAL.items()]},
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
            "seg_val",
            paths("seg_train/seg_train/{label}/{id}.png", TRAIN)
            | paths("seg_val/seg_val/{label}/{id}.png", VAL),
        ),
    ],
    ids=["table", "folder", "list", "folder within the table", "unpacked twice"],
)
def test_an_official_split_beside_the_data_is_taken(read_data, tmp_path, data, unused, files):
    data = read_data(put(tmp_path, files) / data)
    assert (data.labels("train"), data.labels("val")) == (TRAIN, VAL)
    by_name = data.again("--task.split_column", "none")
    assert f"{unused} looks like the official val split" in by_name.report
    assert by_name.again("--task.as_is", "unused_files").labels("val") != VAL


TEST = {f"x{n}": "ab"[n % 2] for n in range(4)}
SPLITS, ALL = {"train": TRAIN, "val": VAL, "test": TEST}, TRAIN | VAL | TEST


def assert_official_splits(data):
    assert [data.labels(split) for split in ("train", "val", "test")] == [TRAIN, VAL, TEST]
    assert not data.warnings


def test_a_test_list_beside_the_validation_list(read_data, tmp_path):
    files = paths("images/{label}/{id}.png", TRAIN | VAL | TEST)
    for name, labels in {"val1": VAL, "test1": TEST, "test2": VAL}.items():
        files[f"labels/{name}.txt"] = [f"{label}/{key}.png" for key, label in labels.items()]
    assert_official_splits(read_data(put(tmp_path, files) / "images"))


def test_the_test_split_picks_nothing_unless_it_is_asked_to(read_data, tmp_path):
    put(tmp_path, paths("train/{label}/{id}.png", TRAIN) | paths("test/{label}/{id}.png", TEST))
    data = read_data(tmp_path)
    assert (data.labels("train", "val"), data.labels("test")) == (TRAIN, TEST)
    assert data.again("--task.validate_on_test", "true").labels("val") == TEST


def test_a_bare_list_beside_a_table_whose_label_is_named(read_data, tmp_path):
    table = ["id,finding,age", *(f"{key},{label},50" for key, label in (TRAIN | VAL).items())]
    files = paths("images/{id}.png", TRAIN | VAL) | {"t.csv": table, "test_list.txt": list(VAL)}
    data = read_data(put(tmp_path, files) / "t.csv", "--task.label_column", "finding")
    assert (data.labels("train", "val"), data.labels("test")) == (TRAIN, VAL)


def test_a_split_in_a_table_of_its_own(read_data, tmp_path):
    parts = [f"{key}.png,{n}" for n, split in enumerate([TRAIN, VAL, TEST]) for key in split]
    files = {"t.csv": rows(TRAIN | VAL | TEST), "partition.csv": ["image_id,partition", *parts]}
    put(tmp_path, files | paths("i/{id}.png", TRAIN | VAL | TEST))
    stop = read_data.stops(tmp_path / "t.csv", says=r"partition\.csv looks, by its name")
    assert_official_splits(stop.follow())


@pytest.mark.parametrize("data", ["images", "", "image_class_labels.txt"])
def test_lists_that_share_an_id(read_data, tmp_path, data):
    both = list(enumerate((TRAIN | TEST).items(), 1))
    lists = {
        "images.txt": [f"{n} {label}/{key}.png" for n, (key, label) in both],
        "image_class_labels.txt": [f"{n} {label}" for n, (_, label) in both],
        "train_test_split.txt": [f"{n} {int(key in TRAIN)}" for n, (key, _) in both],
    }
    put(tmp_path, paths("images/{label}/{id}.png", TRAIN | TEST) | lists)
    cured = read_data.stops(tmp_path / data, says=r"train_test_split\.txt looks").follow()
    assert (cured.labels("train", "val"), cured.labels("test")) == (TRAIN, TEST)


def test_a_padded_list_of_attributes(read_data, tmp_path):
    lines = [f"{key}.png {1 if label == 'a' else -1:2}  1 -1" for key, label in TRAIN.items()]
    lists = {"list_attr.txt": ["12", "Round Striped Shiny ", *lines]}
    lists["list_bbox.txt"] = ["12", "image_id x y", *(f"{key}.png 3 4" for key in TRAIN)]
    put(tmp_path, paths("pics/{id}.png", TRAIN) | lists)
    read_data.stops(tmp_path / "list_attr.txt", says=r"'Round'.*--task\.label_column")
    labels = read_data(tmp_path, "--task.label_column", "Round").labels()
    assert labels == {key: "1" if label == "a" else "-1" for key, label in TRAIN.items()}


@pytest.mark.parametrize("name", ["train_test_split.txt", "test_list.mat"])
def test_a_split_that_cannot_be_read(read_data, tmp_path, name):
    put(tmp_path, paths("images/{label}/{id}.png", TRAIN) | {name: ["1 0", "2 1"]})
    stop = read_data.stops(tmp_path / "images", says=f"{name} looks, by its name, like an official")
    assert "For " not in stop.message and stop.as_it_is().labels() == TRAIN


def test_many_images_that_cannot_be_used(read_data, tmp_path):
    put(tmp_path, paths("{label}/{id}.jpg", TRAIN) | paths("{label}/{id}.CR2", TRAIN))
    assert read_data(tmp_path).labels() == TRAIN
    put(tmp_path, paths("{label}/{id}.dcm", VAL))
    assert read_data.stops(tmp_path, says="6 images are in no class").as_it_is().labels() == TRAIN


def test_a_split_whose_images_lie_outside_the_image_dir(read_data, tmp_path):
    files = paths("large/{id}.png", TRAIN) | paths("val_large/{id}.png", VAL)
    put(tmp_path, files | {"p_train.csv": rows(TRAIN), "p_val.csv": rows(VAL)})
    data = read_data(tmp_path / "p_train.csv", "--task.image_dir", tmp_path / "large")
    assert data.labels("val") == VAL


def test_folders_that_are_only_the_parts_of_a_download(read_data, tmp_path):
    files = {f"images_part_{n // 6}/{key}.png": None for n, key in enumerate(TRAIN)}
    table = ["id,dx,age", *(f"{key},{label},50" for key, label in TRAIN.items())]
    put(tmp_path, files | {"metadata.csv": table})
    assert read_data.stops(tmp_path, says="parts of a download").follow().labels() == TRAIN


def test_a_field_that_the_first_line_lacks(read_data, tmp_path):
    lines = [f'{{"file": "{key}.png", "label": "{label}"}}' for key, label in TRAIN.items()]
    put(tmp_path, paths("{id}.png", TRAIN | VAL) | {"t.jsonl": ['{"file": "v0.png"}', *lines]})
    with pytest.raises(UsageError, match="line 1: the label is empty"):
        read_data(tmp_path / "t.jsonl")


def test_a_column_setting_is_never_ignored_in_silence(read_data, tmp_path):
    put(tmp_path, paths("{label}/{id}.png", TRAIN))
    read_data.stops(tmp_path, "--task.label_column", "y", says="label_column is given, but no")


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
    pixels[2 * number : 2 * number + 24, 8 + 16 * (number % 3) :][:, :20] = 255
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
    put(tmp_path, {image.format(*pair): None for pair in pairs})
    put(tmp_path, {its_mask.format(*pair): mask(pair[1]) for pair in pairs})
    stop = read_data.stops(tmp_path, says="20 of the 40 images look like masks")
    names = {name for split in stop.follow("exclude").splits.values() for name in split.names()}
    assert names == {image.format(*pair) for pair in pairs}
    assert sum(stop.as_it_is().sizes.values()) > 30


def test_a_list_beside_masks(read_data, tmp_path):
    both = TRAIN | TEST
    files = {f"annotations/trimaps/{key}.png": mask(n) for n, key in enumerate(both)}
    for name, labels in {"trainval": TRAIN, "test": TEST}.items():
        files[f"annotations/{name}.txt"] = [f"{k} {' ab'.index(v)} 1" for k, v in labels.items()]
    put(tmp_path, files | paths("images/{id}.jpg", both))
    stop = read_data.stops(tmp_path, says="look like masks")
    data = stop.follow()
    assert "exclude" not in stop.message and data.splits["test"].root == tmp_path / "images"
    assert set(data.labels("test")) == set(TEST) and data.classes == ["1", "2"]


def test_ids_that_lead_to_the_masks(read_data, tmp_path):
    files = {f"notes/trimaps/{key}.png": mask(n) for n, key in enumerate(TRAIN)}
    put(tmp_path, files | paths("images/{id}.jpg", TRAIN) | {"notes/t.csv": rows(TRAIN)})
    cured = read_data.stops(tmp_path / "notes/t.csv", says="look like masks").follow()
    assert cured.labels() == TRAIN and cured.splits["train"].root == tmp_path / "images"


def test_a_class_of_drawings_is_no_set_of_masks(read_data, tmp_path):
    files = {f"sketch/{n}.png": mask(n) for n in range(9)} | {
        f"photo/{n}.png": None for n in range(9)
    }
    assert read_data(put(tmp_path, files)).classes == ["photo", "sketch"]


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
    assert "No problems found." in checked
    train(run, *flags, "--logger_rank", 1, "--quiet", ranks=2).expect()
    report = (run / "data_report.txt").read_text()
    for said in [
        "Columns of t.csv: 'id' for the path, 'dx' for the label; unused: lesion, age",
        "Unused there: 3 image(s) that no row lists, notes/",
        "Taking --task.group_column lesion",
        "Validation: about 10% of each class",
        "Images in train/val: ",
        ".png (8 x 8, colour) is ",
    ]:
        assert report.count(said) == 1 and checked.count(said) == 1, report
    assert "Augmentation: RandomCrop, RandomHorizontalFlip with p=0.5" in report
    resume(run, "--steps", 2, "--logger_rank", 0).expect()
    assert (run / "data_report.txt").read_text() == report


def test_a_table_of_numbered_splits_beside_class_folders(read_data, tmp_path):
    parts = {key: 0 if key in TRAIN else 1 if key in VAL else 2 for key in TRAIN | VAL | TEST}
    lines = [f"{v}/{k}.png,{k[0]},{n % 3},{parts[k]}" for n, (k, v) in enumerate(ALL.items())]
    put(tmp_path, paths("{label}/{id}.png", ALL) | {"metadata.csv": ["file,u,w,split", *lines]})
    assert_official_splits(read_data.stops(tmp_path, says="these images splits").follow("folder_1"))


def test_lists_of_the_splits_one_folder_up(read_data, tmp_path):
    lists = {f"sat-{name}.txt": [f"{k}.png" for k in each] for name, each in SPLITS.items()}
    put(tmp_path, paths("2750/{label}/{id}.png", ALL) | lists)
    assert_official_splits(read_data.stops(tmp_path / "2750", says="official split").follow())


def test_a_column_with_train_and_an_unknown_value(read_columns):
    stop = read_columns(stage=lambda n: "holdout" if n % 5 == 0 else "train", says="like a split")
    assert stop.follow().sizes == {"train": 192, "val": 48}


def test_no_advice_makes_a_class_of_unlabelled_images(read_data, tmp_path):
    files = paths("seg_train/seg_train/{label}/{id}.png", TRAIN)
    files |= paths("seg_test/seg_test/{label}/{id}.png", VAL)
    put(tmp_path, files | paths("seg_pred/seg_pred/{id}.png", TEST))
    data = read_data.stops(tmp_path, says="count as the classes").follow()
    assert data.classes == ["a", "b"] and data.labels("test") == VAL
