"""Find the data that the settings name, and see to it that there is a validation split."""

import logging
from pathlib import Path

from tasks.classification.folders import read_folder
from tasks.classification.images import Split
from tasks.classification.named import DATASETS, read_named
from tasks.classification.sample import write_sample
from tasks.classification.settings import Settings

log = logging.getLogger(__name__)


def load_splits(settings: Settings) -> tuple[list[str], dict[str, Split]]:
    """The class names, and `train`, `val` and perhaps `test`."""
    data_dir = Path(settings.data_dir).expanduser()
    if settings.data is None:
        classes, splits = read_folder(write_sample(data_dir / "shapes"))
    elif settings.data in DATASETS:
        classes, splits = read_named(settings.data, data_dir)
    else:
        classes, splits = read_folder(Path(settings.data))

    if "val" in splits:
        if settings.val_fraction:
            log.warning("Ignoring task.val_fraction, because the data has a validation split.")
    elif "test" in splits and settings.val_fraction is None:
        log.warning(
            "The test split stands in for validation, so the best checkpoint is chosen on test "
            "data. Report the last step's figures, or hold data out with --task.val_fraction 0.1."
        )
        splits["val"] = splits["test"]
    else:
        fraction = settings.val_fraction or 0.1
        splits["train"], splits["val"] = splits["train"].hold_out(fraction, settings.split_seed)
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    names = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
    log.info("Data: %s; %d classes: %s", sizes, len(classes), names)
    return classes, splits
