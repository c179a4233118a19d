"""A generated project's own tests turn red, with a hint, when an edit breaks a guarantee."""

import subprocess

import pytest

from support.projects import generate

UNSEEDED = (
    "tasks/classification/images.py",
    "        image = self.transform(image)",
    "        image = image.roll(int(np.random.default_rng().integers(30)), 1)\n"
    "        image = self.transform(image)",
)
MEAN_IN_THE_TASK = ("tasks/classification/task.py", 'reduction="sum"', 'reduction="mean"')
MEAN_IN_THE_LOOP = (
    "train.py",
    "loss * share",
    "loss / sum(run.counts)",
)
MEAN_IN_EVALUATION = ("tasks/classification/task.py", '"none").sum()', '"none").mean()')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "tests", "hint"),
    [
        (UNSEEDED, "seed_decides or resumed", "unseeded generator"),
        (MEAN_IN_THE_TASK, "is_a_sum", "Return Mean(value)"),
        (MEAN_IN_THE_LOOP, "same_updates", "mean of means"),
        (MEAN_IN_EVALUATION, "adds_up", "evaluate() is a mean"),
    ],
    ids=["unseeded", "mean in the task", "mean in the loop", "mean in evaluation"],
)
def test_a_broken_guarantee_is_noticed(tmp_path, edit, tests, hint):
    project, (name, old, new) = generate(tmp_path), edit
    source = (project / name).read_text()
    assert source.count(old) == 1
    (project / name).write_text(source.replace(old, new))
    command = ["pytest", "--tb=line", "-k", tests, "--basetemp", tmp_path / "scratch"]
    output = subprocess.run(command, cwd=project, capture_output=True, text=True).stdout
    assert "AssertionError: " in output and hint in output and " passed" not in output, output
