"""`--task.class_weights` as a factor for each class."""

import numpy as np

from tasks.classification.images import Split
from tasks.classification.settings import Settings
from utils.errors import UsageError, check_choice


def weigh_classes(settings: Settings, classes: list[str], train: Split) -> list[float]:
    given = settings.class_weights
    if isinstance(given, dict):
        for name in given:
            check_choice("class in task.class_weights:", name, classes)
        return [float(given.get(name, 1)) for name in classes]
    if isinstance(given, list):
        if len(given) != len(classes):
            raise UsageError(
                f"task.class_weights has {len(given)} values for {len(classes)} classes."
            )
        return list(map(float, given))

    counts = train.count_by_class(len(classes))
    if settings.is_multi_label:  # a tag's images then weigh as much as those without it
        return (np.maximum(len(train) - counts, 1) / np.maximum(counts, 1)).tolist()
    return (len(train) / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
