"""Multi-label classification: a sigmoid for each class, or tag, and scikit-learn's metrics."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tasks.base import Rows

DIRECTIONS = {"map": "max", "auroc": "max", "f1": "max", "micro_f1": "max", "loss": "min"}


def loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None = None, smoothing: float = 0.0
) -> Tensor:
    """The mean over the tags, summed over the images."""
    targets = targets * (1 - smoothing) + smoothing / 2
    losses = F.binary_cross_entropy_with_logits(
        logits, targets, reduction="none", pos_weight=weights
    )
    return losses.mean(1).sum()


def evaluate(logits: Tensor, targets: Tensor) -> dict[str, Tensor | Rows]:
    return {"loss": loss(logits, targets), "logits": Rows(logits), "has_tag": Rows(targets > 0.5)}


def summarize(totals: Mapping[str, Tensor]) -> dict[str, float]:
    """A mean over tags leaves out those for which the metric is not defined."""
    tags = describe_tags(totals)
    metrics = {"loss": float(totals["loss"]) / int(totals["samples"])}
    for metric, key in [("map", "average_precision"), ("auroc", "auroc"), ("f1", "f1")]:
        values = [tag[key] for tag in tags if tag[key] is not None]
        metrics[metric] = sum(values) / len(values) if values else math.nan
    metrics["micro_f1"] = _f1(totals["logits"] > 0, totals["has_tag"])
    return metrics


def describe_tags(totals: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    return list(map(_describe_tag, totals["logits"].T, totals["has_tag"].T))


def predict(logits: Tensor, classes: list[str], separator: str | None) -> list[dict[str, Any]]:
    """For each image, the tags that are more likely than not, and the probability of each tag."""
    separator = " " if separator == "space" else separator or "|"
    rows = []
    for own, chances in zip((logits > 0).tolist(), logits.sigmoid().tolist(), strict=True):
        labels = separator.join(name for name, is_on in zip(classes, own, strict=True) if is_on)
        by_tag = {f"p_{name}": round(p, 6) for name, p in zip(classes, chances, strict=True)}
        rows.append({"labels": labels, **by_tag})
    return rows


def _describe_tag(logits: Tensor, has_tag: Tensor) -> dict[str, Any]:
    samples = int(has_tag.sum())
    facts = {"average_precision": None, "auroc": None, "f1": None, "samples": samples}
    if not samples or logits.isnan().any():
        return facts
    hits, false_alarms = _count_at_each_threshold(logits, has_tag)
    precision = hits[1:] / (hits + false_alarms)[1:]
    area = torch.trapezoid(hits, false_alarms) / (samples * false_alarms[-1])
    return facts | {
        "average_precision": float((precision * hits.diff()).sum()) / samples,
        "auroc": float(area) if samples < len(has_tag) else None,
        "f1": _f1(logits > 0, has_tag),
    }


def _count_at_each_threshold(logits: Tensor, has_tag: Tensor) -> tuple[Tensor, Tensor]:
    """From none up, the images above it that have the tag, and those that lack it."""
    ranked, order = logits.sort(descending=True)
    taken = ranked.unique_consecutive(return_counts=True)[1].cumsum(0)  # equal ones pass together
    hits = has_tag[order].cumsum(0)[taken - 1]
    return F.pad(hits, (1, 0)).double(), F.pad(taken - hits, (1, 0)).double()


def _f1(guessed: Tensor, has_tag: Tensor) -> float:
    return 2 * int((guessed & has_tag).sum()) / max(1, int(guessed.sum() + has_tag.sum()))
