"""Find labels that are no plain classes: multi-label data, measurements, or classes with notes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from tasks.classification.data_checks.finding import Changes, Finding
from tasks.classification.data_checks.unused_files import other_data_paths
from tasks.classification.reading.labels import split_tags
from tasks.classification.reading.listings import Listing
from tasks.classification.settings import Settings

NO_CLASS = re.compile(r"[a-z]\W?_?\d+$|^\d{4}|^(train|val|test)", re.IGNORECASE)
"""A folder of a patient, a batch, a date or a split."""
USUAL_ENCODINGS = ("cp1252", "cp1251", "cp1250", "shift_jis", "gbk", "cp949")
SEPARATORS = ("|", ";", ",", "+", "/", "space")
BEGINNINGS = (r"^[^,;:|(]+", r"^[\w-]+", r"^[^\W_]+")
FEWEST_MEASUREMENTS = 20


def check_labels(train: Listing, settings: Settings) -> Iterator[Finding]:
    # A path that is found with such letters settles the encoding.
    has_open_encoding = train.encoding_is_a_guess and not "".join(train.labels).isascii()
    if has_open_encoding and all(map(str.isascii, train.split.names())):
        message = f"{train.source} is not Unicode, and its labels depend on the encoding."
        options = [{"encoding": encoding} for encoding in USUAL_ENCODINGS]
        yield Finding(message, options, {"encoding": "cp1252"})
    if settings.is_multi_label or settings.label_pattern or settings.label_bins or train.classes:
        return
    counts = train.count_labels()
    example = max(counts, key=len)
    option: Changes
    if train.label_column and _are_measurements(counts):
        values = np.repeat([float(label) for label in counts], list(counts.values()))
        edges = {float(f"{edge:.3g}") for edge in np.quantile(values, [1 / 3, 2 / 3])}
        looks = f"a measured number, from {values.min():g} to {values.max():g}"
        looks += ". That calls for a regression task, or for ranges"
        option = {"label_bins": sorted(edges)}
    elif pattern := _find_beginning(counts):
        looks = f"a class with more text after it, as in {example[:60]!r}"
        option = {"label_pattern": pattern}
    elif separator := _find_separator(list(counts)):
        looks = f"multi-label data, as in {example[:60]!r}"
        option = {"label_separator": separator}
    elif train.label_column and (spellings := _find_spellings(counts, settings.label_map)):
        rare, usual = next(iter(spellings.items()))
        looks = f"fewer classes in several spellings, such as {rare!r} and {usual!r}"
        option = {"label_map": settings.label_map | spellings}
    else:
        return
    where = f" in {train.label_column!r}" if train.label_column else ""
    message = f"{train.source}: the {len(counts)} labels{where} look like {looks}."
    yield Finding(message, [option], "labels")


def check_class_folders(train: Listing, settings: Settings) -> Iterator[Finding]:
    """If the classes hold folders of the same names, either level may be the classes."""
    if train.lines is not None or settings.label_column:
        return
    folders = Counter(tuple(name.split("/")[:-1]) for name in train.split.names())
    inner = {parts: parts[-1] for parts in folders if parts[1:] and not NO_CLASS.search(parts[-1])}
    classes_with = Counter(name for _, name in {(parts[0], name) for parts, name in inner.items()})
    shared = [parts for parts, name in inner.items() if classes_with[name] > 1]
    if len(classes_with) > 1 and sum(folders[parts] for parts in shared) > len(train) / 2:
        first = shared[0]
        yield Finding(
            f"{train.source}: folders such as {first[0]} count as the classes, but they hold "
            f"folders of the same names, such as {first[-1]}.",
            [*other_data_paths(train.source), {"label_column": f"folder_{len(first)}"}],
            "labels",
        )


def _find_spellings(counts: dict[str, int], renamed: dict[str, str]) -> dict[str, str]:
    """Each rarer one with the usual one. `a` and `A` may well be two letters to tell apart."""
    usual: dict[str, str] = {}
    labels = [name for name, _ in Counter(counts).most_common() if name not in renamed]
    plain = {n: re.sub(r"\.0+$", "", n.casefold()) if len(n) > 1 else n for n in labels}
    spellings = {label: usual.setdefault(plain[label], label) for label in labels}
    return {label: other for label, other in spellings.items() if label != other}


def _are_measurements(counts: dict[str, int]) -> bool:
    """Classes are numbered from 0 or 1, or have ids that lie far apart."""
    if not all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?", label) for label in counts):
        return False
    values, sizes = np.array(sorted((float(label), n) for label, n in counts.items())).T
    if (values % 1).any():
        return len(values) >= FEWEST_MEASUREMENTS / 2
    if len(values) < FEWEST_MEASUREMENTS:
        return False
    density = len(values) / (values[-1] - values[0] + 1)
    if values[0] in (0, 1) and density >= 0.9:
        return _is_a_hill(sizes)
    is_evenly_spaced = len(set(np.diff(values))) == 1
    return bool(density >= 0.25 or is_evenly_spaced or sizes.mean() < 3 or _is_a_hill(sizes))


def _is_a_hill(sizes: np.ndarray) -> bool:
    """Neighbouring values are about equally frequent, and those at both ends are rare."""
    tenths = [part.mean() for part in np.array_split(sizes, 10)]
    if max(tenths) < 3 * max(tenths[0], tenths[-1]):
        return False
    return bool(np.corrcoef(sizes[:-1], sizes[1:])[0, 1] > 0.5)


def _find_beginning(counts: dict[str, int]) -> str | None:
    """Most labels are rare, and yet they begin in only a few ways."""
    if sum(size <= 2 for size in counts.values()) < len(counts) / 2:
        return None
    for pattern in BEGINNINGS:
        matches = [re.search(pattern, label) for label in counts]
        parts = [(match[0].strip(), match.string[match.end() :]) for match in matches if match]
        heads = {head for head, _ in parts}
        # Among tags, one that begins a label also stands later in others.
        mixed = sum(bool({*re.findall(r"[\w-]+", rest)} & (heads - {head})) for head, rest in parts)
        are_few = len(parts) == len(counts) and 2 <= len(heads) <= len(counts) / 3
        if are_few and mixed < len(parts) / 5:
            return pattern
    return None


def _find_separator(labels: list[str]) -> str | None:
    """Tags recur, and in changing places. The words of `ace of clubs` keep theirs."""
    for separator in SEPARATORS:
        places = defaultdict(list)
        for label in labels:
            for place, tag in enumerate(split_tags(label, separator)):
                places[tag].append(place)
        uses = sum(map(len, places.values()))
        moving = sum(len(set(each)) > 1 for each in places.values())
        if uses >= 1.5 * len(places) and moving >= max(1, len(places) / 3):
            return separator
    return None
