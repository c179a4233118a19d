"""Draw the curves for `compare.py --plot`: the losses and the best metric, by step."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from engine.after.outputs import new_output
from engine.after.results import Run
from utils.errors import UsageError
from utils.runs.folder import stream_rows

Curve = dict[int, float]


def read_curves(run: Run, metrics: list[str]) -> dict[str, Curve]:
    """A value that was not finite leaves a gap."""
    curves: dict[str, Curve] = {metric: {} for metric in metrics}
    for row in stream_rows(run.folder):
        for metric in curves.keys() & row.keys():
            curves[metric][row["step"]] = math.nan if row[metric] is None else row[metric]
    return {metric: dict(sorted(curve.items())) for metric, curve in curves.items()}


def draw_group(axes: Any, runs: list[Run], curves: list[Curve], color: Any) -> None:
    """A thin line for each run. The mean and the band are of the runs in the table's mean."""
    for run, curve in zip(runs, curves, strict=True):
        style = ".-" if run.has_result else ".--"
        axes.plot(list(curve), list(curve.values()), style, color=color, linewidth=0.6, ms=2)
    counted = [curve for run, curve in zip(runs, curves, strict=True) if run.has_result]
    if not counted or not all(counted):
        return
    # It ends with the shortest run, or it would jump wherever a seed has stopped early.
    first, last = max(map(min, counted)), min(map(max, counted))
    steps = sorted({step for curve in counted for step in curve if first <= step <= last})
    values = np.array([np.interp(steps, list(curve), list(curve.values())) for curve in counted])
    mean = values.mean(axis=0)
    axes.plot(steps, mean, color=color, linewidth=2)
    if len(counted) > 1:
        std = values.std(axis=0, ddof=1)
        axes.fill_between(steps, mean - std, mean + std, color=color, alpha=0.2, linewidth=0)


def plot_curves(groups: list[tuple[str, list[Run]]], output: Path) -> None:
    """Each group comes with its label."""
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError as error:
        raise UsageError("--plot needs matplotlib. Run `pip install matplotlib`.") from error
    if output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(
            f"--plot writes a .png, .pdf or .svg, not {output}. The folder goes first."
        )

    names = ["train/loss", "val/loss"]
    for best in (run.metric for _, runs in groups for run in runs):
        names += [f"val/{best}", best] if best else []  # it may have its split's name already
    logged = [[read_curves(run, names) for run in runs] for _, runs in groups]
    panels = {}
    for name in dict.fromkeys(names):
        curves = [[of_run[name] for of_run in of_group] for of_group in logged]
        if any(map(any, curves)):
            panels[name] = curves
    if not panels:
        raise UsageError("no run has logged anything to plot yet.")

    colors = colormaps["tab10"] if len(groups) <= 10 else colormaps["turbo"].resampled(len(groups))
    figure = Figure(figsize=(5 * len(panels), 4))
    for place, (name, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, title=name, xlabel="step")
        for number, (_, runs) in enumerate(groups):
            draw_group(axes, runs, curves[number], colors(number))
        if name.endswith("loss") and axes.dataLim.ymin > 0:  # or the first steps hide the rest
            axes.set_yscale("log")
    lines = [Line2D([], [], color=colors(number)) for number in range(len(groups))]
    labels = [label.replace("$", r"\$") for label, _ in groups]  # or it would be read as maths
    title = "mean ± std of n runs; dashed runs are not in it"
    figure.legend(lines, labels, title=title, loc="upper center", bbox_to_anchor=(0.5, -0.02))
    with new_output(output) as path:
        figure.savefig(path, dpi=150, bbox_inches="tight")
