"""Tell samples apart by ids, to hold the same ones out again, and to notice those trained on."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UsageError

log = logging.getLogger(__name__)

MOST_IDS_KEPT = 1 << 16
FEW_COPIES = 0.1
"""The share of a held-out split whose copies training leaves out without asking."""
FEW_SEEN = 0.01
"""The share of a scored split that the weights may have been trained on by chance."""
KEEP_OVERLAP = "If that is meant, add --task.overlap keep."


def identify(contents: Iterable[str | bytes]) -> np.ndarray:
    """An id of 64 bits for each."""
    encoded = (c.encode(errors="surrogateescape") if isinstance(c, str) else c for c in contents)
    return np.frombuffer(b"".join(hashlib.sha1(each).digest()[:8] for each in encoded), "<u8")


def mix(ids: np.ndarray) -> np.ndarray:
    """SplitMix64's last step: each bit of an id changes all bits of the result."""
    ids = (ids ^ (ids >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    ids = (ids ^ (ids >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ids ^ (ids >> np.uint64(31))


def draw_for_each(ids: np.ndarray, seed: int = 0) -> np.ndarray:
    """A number from 0 to 1 that depends on nothing but the id and the seed."""
    return mix(ids ^ identify([str(seed)])) / 2.0**64


def are_many(copies: int, held_out: float) -> bool:
    return copies > FEW_COPIES * held_out and copies >= min(3, held_out)


def check_copies(finding: str, is_many: bool, may_drop: bool, overlap: str) -> None:
    """For a new run whose training data has copies of held-out samples."""
    if not may_drop:
        raise UsageError(f"{finding}. Give it other data to hold out. {KEEP_OVERLAP}")
    if is_many and overlap != "drop":
        cure = "To train without those copies, add --task.overlap drop."
        raise UsageError(f"{finding}. {cure} {KEEP_OVERLAP}")


def sketch(*ids: np.ndarray) -> np.ndarray:
    """The lowest ids. They are a random sample, and the same one of any set that has them."""
    return np.unique(np.concatenate([np.empty(0, np.uint64), *ids]))[:MOST_IDS_KEPT]


def count_seen(ids: np.ndarray, trained_on: np.ndarray) -> tuple[int, int]:
    """How many of the ids a sketch has, and of how many it can tell."""
    if len(trained_on) == MOST_IDS_KEPT:
        ids = ids[ids <= trained_on[-1]]
    return int(np.isin(ids, trained_on).sum()), len(ids)


def check_unseen(seen: int, compared: int, what: str, overlap: str) -> None:
    """For a figure of weights that were trained before. `overlap` is the task's setting."""
    finding = f"the weights were trained on {seen:,} of {compared:,} {what}"
    if seen > FEW_SEEN * compared and overlap != "keep":
        raise UsageError(
            f"{finding}, so the figures would be too good. Score other data, or split it as the "
            f"weights' own run did. {KEEP_OVERLAP}"
        )
    if seen:
        log.warning("Not all is unseen: %s.", finding)


def as_text(ids: np.ndarray) -> str:
    """For a task's state_dict."""
    return ids.astype("<u8").tobytes().hex()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), "<u8")


def read_task_state(weights: Path) -> dict[str, Any]:
    """What the task saved in the checkpoint that holds this file. Other files have nothing."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if weights.name in ("model.pt", "trainer.pt") and weights.with_name("meta.json").exists():
            trainer = weights.with_name("trainer.pt")
            return dict(torch.load(trainer, "cpu", weights_only=True, mmap=True)["task"])
    return {}


def read_fingerprints(weights: Path) -> dict[str, str]:
    """Of each split, in the checkpoint that holds this file. Other files have none."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads(weights.with_name("meta.json").read_bytes())["progress"]["data"])
    return {}


def check_same_hold_out(weights: Path, parts: list[str], overlap: str) -> None:
    """For weights of the same data, whose checkpoint has no record of what they were trained on.

    One split that their run held out must have all of the `parts` in its fingerprint.
    """
    held_out = [text for split, text in read_fingerprints(weights).items() if split != "train"]
    # As whole words, or `70 tokens` would pass for `170 tokens`.
    patterns = [rf"(^| ){re.escape(part)}($|[ ,])" for part in parts]
    is_same = any(all(re.search(pattern, text) for pattern in patterns) for text in held_out)
    if overlap != "keep" and not is_same:
        raise UsageError(
            f"{weights.parent} was validated on other samples, so it may have been trained on "
            "those that are held out now. Give new samples as --task.val_data, or use that run's "
            f"data, with its config.yaml as --config. {KEEP_OVERLAP}"
        )
