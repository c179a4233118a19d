"""Find a file as a row names it: with backslashes, in other case, or by a bare id."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from tasks.classification.decoding import is_image, is_image_name
from utils.errors import UsageError
from utils.reading.listing import is_folder, list_entries, normal_name, split_in_name, walk_files


class Row(NamedTuple):
    line: int
    path: str
    label: str


class Finder:
    def __init__(self, table: Path, root: Path) -> None:
        self.table, self.root = table, root
        self.names_in = cache(self._names_in)

    def knows(self, name: str) -> bool:
        return bool(name and self._anywhere(normal_name(name)))

    def find_all(self, rows: list[Row], split: str) -> list[str]:
        """The paths below the root: all from one folder, or else each from wherever it is."""
        folders = self._best_folders(rows[:: max(1, len(rows) // 20)], split)
        is_of_one_class = any(row.label == Path(folders[0]).name for row in rows if row.label)
        paths = [""] * len(rows)
        if len(folders) == 1 and not is_of_one_class:
            paths = [self._find(folders[0], row) for row in rows]
            if all(paths):
                return paths

        found = [self._anywhere(row.path) for row in rows]
        if missing := [row for row, *hits in zip(rows, paths, found, strict=True) if not any(hits)]:
            listed = ", ".join(f"{row.path} (line {row.line})" for row in missing[:5])
            zeros = " A spreadsheet may have dropped leading zeros." * missing[0].path.isdigit()
            raise UsageError(
                f"{self.table}: {len(missing)} image(s) are not in {self.root}: {listed}.{zeros} "
                "Mend those rows, or set --task.image_dir."
            )
        # One rule must serve all rows, or an image that train/ lacks would be taken from test/.
        rules: list[Callable[[Row, list[str]], bool]] = [
            lambda row, parents: True,
            lambda row, parents: split in map(split_in_name, parents),
            lambda row, parents: row.label in parents,
            lambda row, parents: row.label in parents and split in map(split_in_name, parents),
        ]
        for rule in rules:
            chosen = [
                [path for path in candidates if rule(row, normal_name(path).split("/")[:-1])]
                for row, candidates in zip(rows, found, strict=True)
            ]
            if all(len(candidates) == 1 for candidates in chosen):
                return [candidates[0] for candidates in chosen]
        if folders[1:]:
            what = f"{self.table} could mean the images in {folders[0]} or those in {folders[1]}"
        else:
            row, paths = next(pair for pair in zip(rows, found, strict=True) if len(pair[1]) != 1)
            what = f"{self.table}, line {row.line}: {row.path} could be any of {paths[:5]}"
        raise UsageError(f"{what}. Set --task.image_dir.")

    # ---- In one folder ----

    def _best_folders(self, rows: list[Row], split: str) -> list[str]:
        """The table's own, or else those up to two levels below that have the most of the rows."""
        level = [""]
        for _ in range(3):
            hits = {folder: sum(bool(self._find(folder, row)) for row in rows) for folder in level}
            if most := max(hits.values(), default=0):
                best = [folder for folder in level if hits[folder] == most]
                # Both train/ and test/ may have a 1.jpg.
                word = split if split != "train" else re.split(r"[\W_]", self.table.name)[0]
                for hint in (word.lower(), split):
                    best = [folder for folder in best if hint and hint in folder.lower()] or best
                return best
            level = [
                f"{folder}{entry.name}/"
                for folder in level
                for entry in list_entries(self.root / folder)
                if is_folder(entry)
            ]
        return [""]

    def _find(self, folder: str, row: Row) -> str:
        """The path below the root, as the file system spells it; empty if there is none."""
        path = _normal_path(row.path)
        if os.path.isabs(path):
            path, folder = os.path.relpath(path, self.root), ""
        *parents, name = path.split("/")
        for part in parents:
            is_hidden = part.startswith(".")  # and so in no listing
            found = part if is_hidden else self._match(folder, part, row)
            if not found:
                return ""
            folder += f"{found}/"
        found = self._match(folder, name, row) or self._match(folder, f"{name}.*", row)
        return folder + found if found and is_image(f"{self.root}/{folder}{found}") else ""

    def _match(self, folder: str, name: str, row: Row) -> str:
        found = self.names_in(folder).get(name.casefold(), [])
        if found[1:]:
            stem = name.removesuffix(".*")
            found = [n for n in found if normal_name(n).startswith(stem)] or found
        if found[1:]:
            raise UsageError(f"{self.table}, line {row.line}: {row.path} could be any of {found}.")
        return found[0] if found else ""

    def _names_in(self, folder: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for entry in list_entries(self.root / folder) if (self.root / folder).is_dir() else []:
            key = _key(entry.name)
            names[key].append(entry.name)
            if is_image_name(key):
                names[f"{key.rpartition('.')[0]}.*"].append(entry.name)
        return names

    # ---- At any depth ----

    def _anywhere(self, given: str) -> list[str]:
        """Its folders may be fewer than the file's or, as from another machine, more."""
        path = _key(_normal_path(given))
        stem = os.path.splitext(path)[0] if is_image_name(path) else path
        found = []
        for candidate in self._by_stem.get(os.path.basename(stem), []):
            whole = _key(candidate) if stem != path else os.path.splitext(_key(candidate))[0]
            if f"/{whole}".endswith(f"/{path}") or path.endswith(f"/{whole}"):
                found.append(candidate)
        return found

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in walk_files(self.root):
            if is_image_name(path):
                paths[_key(os.path.splitext(os.path.basename(path))[0])].append(path)
        return paths


def _normal_path(path: str) -> str:
    return os.path.normpath(os.path.expanduser(path.replace("\\", "/")))


def _key(name: str) -> str:
    return normal_name(name).casefold()
