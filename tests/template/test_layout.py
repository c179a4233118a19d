"""The shape of a generated project: who may import whom, and what lifts out of it."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.projects import SOURCES

SCRIPTS = {"train", "evaluate", "predict", "export", "compare", "trained"}
MAY_IMPORT = {
    "utils": r"$^",  # but for itself, by relative imports
    "tasks": r"utils\.|tasks\.",
    "engine": r"utils\.|engine\.|config$|tasks\.(base|settings)$",
}
MOST_LINES = {
    **dict.fromkeys(["init", "clipping", "schedulers", "seeding", "precision"], 350),
    "distributed": 700,
    "checkpoint": 1500,
}


def count_lines(files):
    return sum(file.read_text().count("\n") for file in files)


def test_the_top_is_short():
    assert {file.stem for file in SOURCES.glob("*.py")} == {*SCRIPTS, "config"}
    assert count_lines([SOURCES / "train.py"]) <= 170
    assert len(list(SOURCES.glob("utils/*.py"))) <= 25


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    ours = {*SCRIPTS, "config", *MAY_IMPORT}
    for source in (SOURCES / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in (name for name in names if name.partition(".")[0] in ours):
                assert re.match(MAY_IMPORT[folder], name), f"{source} imports {name}"


# The loop itself needs these. Another must be imported where a feature that is off needs it.
PRIVATE_NAMES_OF_EVERY_START = {
    "_pytree",
    "_utils",
    "_BatchNorm",
    "_NormBase",
    "_DropoutNd",
    "_ConvNd",
}
LISTS_IMPORTED_FILES = """
import sys, train, tasks.classification.task, tasks.language_model.task
print(*(getattr(module, "__file__", None) for module in list(sys.modules.values())), sep="\\n")
"""


def test_no_start_depends_on_a_private_name_that_it_does_not_need():
    command = [sys.executable, "-Bc", LISTS_IMPORTED_FILES]
    files = subprocess.check_output(command, cwd=SOURCES, text=True).splitlines()
    found = set()
    for file in (Path(file) for file in files if file.startswith(str(SOURCES))):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                found.update(re.findall(r"\b_[A-Za-z]\w*", ast.unparse(node))[:1])
    assert found == PRIVATE_NAMES_OF_EVERY_START


def imported_with(file, found):
    """It, and the files that its imports at the top bring along."""
    if file not in found:
        found.add(file)
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.level:
                module = file.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
                imported_with(module, found)
    return found


USES_THEM = """
import torch
from mylib.tools import checkpoint, clipping, distributed, init, precision, schedulers, seeding

world = distributed.init_training("cpu")
seeding.set_random_seed(0)
init.init_modules(model := torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
state = {"model": model, "scheduler": schedulers.CosineScheduler(optimizer, 1, 9)}
with precision.get_autocast(precision="bf16", device=world.device)():
    model(torch.ones(2)).sum().backward()
print(round(clipping.dispatch_clip_grad(model.parameters(), 1.0).item() ** 2))
checkpoint.save_checkpoint("saved", 7, state)
print(checkpoint.load_checkpoint("saved/latest", state)["step"])
"""


def test_the_main_parts_lift_out_with_little_else(tmp_path):
    for name, most in MOST_LINES.items():
        files = imported_with(SOURCES / f"utils/{name}.py", set())
        assert count_lines(files) <= most, name
        for file in files:
            copy = tmp_path / "mylib/tools" / file.relative_to(SOURCES / "utils")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    output = subprocess.check_output([sys.executable, "-c", USES_THEM], cwd=tmp_path, text=True)
    assert output.split() == ["3", "7"]
