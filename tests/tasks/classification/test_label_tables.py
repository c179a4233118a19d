"""A table gives what the folder of the same images gives, or names what is in the way."""

import json
import lzma
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.projects import write_images
from tasks.classification.holdout import hold_out
from tasks.classification.settings import Settings
from tasks.classification.splits import load_splits, read_data
from utils.errors import UsageError

LABELS = {"a1": "007", "a2": "NA", "b1": "café, noir", "é 2": "007"}
CLEAN = 'path,label\nimg/a1.png,007\nimg/a2.png,NA\nimg/b1.png,"café, noir"\nimg/é 2.png,007\n'
SEMICOLONS = CLEAN.replace('"', "").replace(",", ";").replace("; ", ", ")


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in LABELS:
        (tmp_path / f"img/{name}.png").touch()

    def read(content, name="train.csv", **settings):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(content.replace(b"ROOT", bytes(tmp_path)))
        classes, splits = read_data(Settings(data=str(tmp_path / name), **settings))
        return {
            part: [
                (str(s.path(i).relative_to(tmp_path)), classes[s.labels[i]]) for i in range(len(s))
            ]
            for part, s in splits.items()
        }

    return read


def lines(**fields):
    return "\n".join(json.dumps({"Image": k, "Label": v, **fields}) for k, v in LABELS.items())


FORMS = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + SEMICOLONS,
    "title": 'Image, as of "May\nExported;by me\n,\n\n' + CLEAN,
    "empty rows and columns": CLEAN.replace("\n", ",,\n\n,,,\n"),
    "padded": CLEAN.replace("path,label", ' File Name , "CLASS" ').replace(",007", " , 007 "),
    "backslashes": CLEAN.replace("img/", ".\\img\\"),
    "absolute": CLEAN.replace("img/", "ROOT/img/"),
    "other case": CLEAN.replace("img/a", "IMG/A").replace(".png", ".PNG"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "ids": CLEAN.replace("path,label", "id,kind").replace("img/", "").replace(".png", ""),
    "no header": CLEAN.partition("\n")[2],
    "reordered": "\n".join([CLEAN.split("\n")[0], *CLEAN.split("\n")[:0:-1]]),
    "no-break space": CLEAN.replace(", noir", ",\xa0noir"),
    "twice": CLEAN * 2,
    "pandas' index": "\n".join(f"{n or ''},{line}" for n, line in enumerate(CLEAN.splitlines())),
    "commas in most cells": "path;label;box\n"
    + SEMICOLONS.partition("\n")[2].replace("\n", ";1,2,3\n"),
    "bare ids and no header": CLEAN.partition("\n")[2].replace("img/", "").replace(".png", ""),
    "unknown names": CLEAN.replace("path,label", "Bild,Art"),
    "path and label": CLEAN.partition("\n")[2].replace(".png,", ".png ").replace('"', ""),
    "xz": lzma.compress(CLEAN.encode("cp1252")),
    "JSON Lines": lines(id=3) + "\n\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_images(read, form):
    expected = sorted(((f"img/{k}.png", v) for k, v in LABELS.items()), key=lambda pair: pair[1])
    assert read(FORMS[form], "t.jsonl" if "JSON" in form else "t.csv") == {"train": expected}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "img/x.png,NA\nTotal,5", r"2 image.*img/x\.png \(line 6\), Total \(line 7\)"),
        (CLEAN + "img/a1.png,NA", "lines 2 and 6: img/a1.png is listed twice"),
        (CLEAN.replace(",NA", ","), "line 3: the label is empty"),
        (CLEAN.replace('"', ""), "line 4: more cells than columns"),
        (CLEAN.replace('noir"', "noir"), "line 4: a quote is not closed"),
        ("id,label\n7,x\n8,y", "dropped leading zeros"),
        ("id,cat,dog\na1,1,1", "no column is the label.*--task.label_columns all"),
        ('id,label,note\na1,x,"5 inch\na2,y,z\n', "line 2: a quote is not closed"),
        ("id,split\na1,train\na2,val", "no column is the label"),
        ("id,class,category\na1,1,0", "several columns could be the label"),
        ("id,label,label\na1,1,0", "several columns could be the label"),
        ("id,label,split\na1,x,tarin", "line 2: unknown split 'tarin'"),
        ("id,label,set\na1,x,train\na2,y,train\nb1,z,val", "class in val of .*t.txt: 'z'"),
        ("id,label,set,patient\na1,x,train,7\na2,y,val,7", "line 3: the group '7' is in val here"),
        ("id,label\na1,x\na2,x", "at least two labels"),
        ("id,label\n", "no rows"),
        ("", "no table"),
        (b"PK\x03\x04\x14\0\0\0", "not a text file"),  # how an Office file begins
        (CLEAN.encode("utf-16-le"), "not a text file.*--task.encoding"),
        (b"\xef\xbb\xbf" + CLEAN.encode("cp1252"), "unknown encoding"),
        (bytes(range(1, 256)), "unknown encoding"),
        ('{"id": "a1", "label": ["x", "y"]}', "line 1: each field must be one text"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_what_is_ambiguous_is_named(read, content, words):
    with pytest.raises(UsageError, match=rf"(t\.txt|unknown).*{words}"):
        read(content, "t.txt")


def test_a_named_encoding_is_used(read):
    assert read(CLEAN.encode("utf-16-le"), encoding="utf-16-le") == read(CLEAN)


def test_ids_are_looked_for_in_the_folder_of_their_split(read, tmp_path):
    shutil.copytree(tmp_path / "img", tmp_path / "other")
    with pytest.raises(UsageError, match="in img/ or those in other/"):
        read("id,label\na1,x\na2,y")
    chosen = read("id,label\na1,x\na2,y", image_dir=str(tmp_path / "other"))
    assert chosen == {"train": [("other/a1.png", "x"), ("other/a2.png", "y")]}
    (tmp_path / "img").rename(tmp_path / "train_images")
    (tmp_path / "other").rename(tmp_path / "test_images")
    table = "nr,y,x,Part\na1,1.0,,Train\na2,1.10,,train\na1,1.10,,TEST\nb1,,,test"
    assert read(table, path_column="nr", label_column="Y", split_column="part") == {
        "train": [("train_images/a1.png", "1.0"), ("train_images/a2.png", "1.10")],
        "test": [("test_images/a1.png", "1.10")],
    }
    (tmp_path / "train_images/a1.jpg").touch()
    with pytest.raises(UsageError, match="line 2: a1 could be any of"):
        read("id,label\na1,x\na2,y")


def test_a_patient_stays_on_one_side(tmp_path):
    write_images(tmp_path, {"a": 30, "b": 30}, size=(2, 2))
    cells = [f"{label}/{n}.png,{label},p{n // 3}" for label in "ab" for n in range(30)]
    (tmp_path / "t.csv").write_text("\n".join(["file,label,Patient ID", *cells]))
    chosen = set()
    for seed in range(4):
        settings = Settings(data=str(tmp_path / "t.csv"), split_seed=seed, val_fraction=0.2)
        splits = load_splits(settings)[1]
        train, val = ({int(s.path(i).stem) // 3 for i in range(len(s))} for s in splits.values())
        assert not train & val and np.bincount(splits["val"].labels).tolist() == [3 * len(val)] * 2
        chosen.add(frozenset(val))
    assert len(chosen) > 1


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12))), st.floats(0.01, 0.99))
def test_holding_out_cuts_no_group_and_loses_no_class(samples, fraction):
    labels, groups = np.array([*samples, (4, 20), (4, 21)]).T
    held = hold_out(labels, groups, fraction, 0)
    assert held.any() and not set(groups[held]) & set(groups[~held])
    assert set(labels[~held]) == set(labels)


def test_a_table_gives_its_folders_images_in_the_same_order(read_data, images, tmp_path):
    cells = [f"{file};{file.parent.name};{file.parts[-3]}" for file in images.glob("*/*/*.png")]
    (tmp_path / "t.csv").write_text("\n".join(["Image;Class;Split", *cells]), "utf-16")
    folder, table = read_data(images), read_data(tmp_path / "t.csv")
    assert table.classes == folder.classes == ["blue", "green", "red"] and not table.warnings
    for ours, theirs in zip(table.splits.values(), folder.splits.values(), strict=True):
        assert list(ours.places()) == list(theirs.places())
        assert ours.labels.tolist() == theirs.labels.tolist()
