"""Keep what a run worked out apart from what it was told. Imports no torch.

The setting `derived` has, for each such key, the value that was asked for and the one that was
found. Under `CAUSES` it has a digest of all other settings.
"""

from collections.abc import Collection, Mapping
from typing import Any

from config import WITHOUT_EFFECT, Config
from engine.settings.parsing import as_json_types
from tasks.settings import task_keys
from utils.files import short_hash
from utils.settings import CLIP_THRESHOLDS, usual_weight_decay

CAUSES = "from settings"
Values = Mapping[str, Any]


def note_derived(config: Config, values: Values) -> dict[str, Any]:
    """`values` are the run's final ones, by dotted key."""
    derived = {key: config.derived[key] for key in still_derived(config.derived, values)}
    for key, asked in config.asked.items():
        is_a_path = isinstance(asked, str) and asked != "auto"  # which was only resolved, or read
        is_a_size = key.endswith("batch_size") and config.accumulation_steps  # which is not saved
        if values.get(key, asked) != asked and not (is_a_path or is_a_size or key == "derived"):
            derived[key] = {"asked": asked, "found": values[key]}
    return derived | {CAUSES: digest_causes(config, values, derived)}


def still_derived(derived: Values, values: Values) -> list[str]:
    """One that has another value now was set by the user."""
    pairs = ((key, pair) for key, pair in derived.items() if isinstance(pair, dict))
    return [key for key, pair in pairs if key in values and values[key] == pair.get("found")]


def without_derived(values: Values) -> dict[str, Any]:
    left_out = ["derived", *still_derived(values.get("derived", {}), as_json_types(values))]
    return {key: value for key, value in values.items() if key not in left_out}


def digest_causes(config: Config, values: Values, derived: Collection[str]) -> str:
    others = {*derived, *WITHOUT_EFFECT, *task_keys(config.task.WITHOUT_EFFECT)}
    return short_hash(sorted(item for item in values.items() if item[0] not in others))


def with_usual_values(values: Values) -> dict[str, Any]:
    """To compare settings of which some were saved with null for these."""
    usual = {
        "clip.threshold": CLIP_THRESHOLDS.get(values.get("clip.mode", "")) or None,
        "optimizer.weight_decay": usual_weight_decay(values.get("optimizer.name", "")),
    }
    return {key: usual.get(key) if value is None else value for key, value in values.items()}
