"""A state machine does to run folders what people do, and holds every figure against a twin.

benchmarks/fault_drill.py runs it at length, through STORIES and STORY_SEED.
"""

import json
import os
import re
import shutil
import statistics
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from support.faults import in_update, kill_in_save, send, zero_some_bytes
from support.processes import start_training
from support.projects import files, read_tables, rows, script, tensorboard_steps
from support.twin import EVAL_EVERY, FLAGS, METHODS, Recipe, twin
from utils.runs.folder import read_rows

ANY = st.integers(0, 11)
ENDINGS = st.sampled_from(["finish", "stop_at", "signal", "kill", "kill in a save"])
RATES = st.sampled_from([0.3, 0.1, 0.5])
MOVES = Counter()


@dataclass
class Model:
    """What the test knows of one run folder."""

    folder: Path
    trail: tuple = ()
    """The recipe of each step."""
    asked: Recipe | None = None
    """What config.yaml says, unless that was cut short."""
    damaged: frozenset = frozenset()
    notes: frozenset = frozenset()
    has_all_it_saved: bool = True
    metrics: set = field(default_factory=lambda: {"loss"})
    """All that `best` has followed."""

    def checkpoints(self):
        found = {}
        for name in ("best", "latest", "step_*.replaced", "step_????????"):
            for path in (self.folder / "checkpoints").glob(name):
                if not path.is_symlink():
                    found[json.loads((path / "meta.json").read_text())["step"]] = path
        return dict(sorted(found.items()))

    def meta(self, step):
        return json.loads((self.checkpoints()[step] / "meta.json").read_text())

    def recipe(self, step):
        saved = self.meta(step)["settings"]
        return Recipe(saved["seed"], saved["optimizer"]["lr"], saved["steps"])

    def score(self, step, metric):
        return pytest.approx(twin(self.trail[:step])[1][metric], rel=1e-3)

    def best(self):
        """The metric, and the best evaluated step of those whose checkpoint is there."""
        on_disk = self.checkpoints()
        newest = self.meta(max(on_disk))
        metric = newest["settings"]["best_metric"]
        evaluated = [r["step"] for r in rows(self.folder) if "val/loss" in r]
        owed = newest["step"] if newest["progress"]["pending_row"] is not None else None
        own = newest["history"]["first_own_step"]
        steps = [step for step in evaluated if step in on_disk and step != owed and step >= own]
        return metric, min(steps, key=lambda s: twin(self.trail[:s])[1][metric], default=None)


class Life(RuleBasedStateMachine):
    def __init__(self, task):
        super().__init__()
        self.task, self.runs, self.names = task, [], iter(range(1000))
        self.root = Path(tempfile.mkdtemp(prefix="life-"))

    def teardown(self):
        shutil.rmtree(self.root)

    def new_folder(self):
        return self.root / f"run_{next(self.names)}"

    def pick(self, number, move):
        MOVES[move] += 1
        return self.runs[-1 - number % len(self.runs)]

    def launch(self, run, recipe, flags, begins_at, ending, when):
        """Train, and then check all that the run folder says."""
        stop_at = begins_at + when + 1
        faults = {
            "signal": [in_update(when + 1, send(SIGTERM))],
            "kill": [in_update(when + 1, send(SIGKILL))],
            "kill in a save": [kill_in_save(when + 1)],
        }
        flags = [*flags, "--stop_at", stop_at] if ending == "stop_at" else flags
        others = {other.folder: files(other.folder) for other in self.runs if other is not run}
        starts = count_starts(run.folder)
        flags = ["--output_dir", run.folder, *flags]
        result = start_training(self.task.project, flags, before=faults.get(ending, ())).wait()
        assert {folder: files(folder) for folder in others} == others
        assert result.status in (0, 143, -SIGKILL) and "Traceback" not in result.output, result
        assert result.status == 0 or ending in faults, result.output

        step = max(run.checkpoints(), default=0)
        assert step >= begins_at
        if count_starts(run.folder) > starts:
            run.asked = recipe
        run.trail = run.trail[:begins_at] + (recipe,) * (step - begins_at)
        run.damaged = frozenset(s for s in run.damaged if s < begins_at and s in run.checkpoints())
        if result.status == 0:
            end = min(recipe.steps, stop_at) if ending == "stop_at" else recipe.steps
            assert step == max(begins_at, end)
        if result.status != -SIGKILL:
            check_folder(run, step)

    def go_on(self, run, ending="finish", when=0, flags=(), **changes):
        on_disk = run.checkpoints()
        sound = [step for step in on_disk if step not in run.damaged]
        # After a kill in its first save, a run cannot know that it has had a checkpoint.
        begins_again = not on_disk and (run.folder / "checkpoints/.none_yet").exists()
        if run.trail and not sound and not begins_again:
            before = {path.name: content for path, (content, _) in files(run.folder).items()}
            result = start_training(self.task.project, ["--output_dir", run.folder]).wait()
            result.expect_mistake("is damaged" if on_disk else "checkpoints are gone")
            assert (run.folder / "metrics.jsonl").read_bytes() == before["metrics.jsonl"]
            assert run.checkpoints().keys() == on_disk.keys()
            return
        recipe = run.asked or (run.trail[-1] if begins_again else run.recipe(max(on_disk)))
        for key, value in changes.items():
            flags = [*flags, {"lr": "--optimizer.lr", "steps": "--steps"}[key], value]
        recipe, step = recipe._replace(**changes), max(sound, default=0)
        is_evaluated = any(
            row["step"] == step and "val/loss" in row for row in read_rows(run.folder)
        )
        is_finished = step >= recipe.steps and is_evaluated
        is_finished = is_finished and run.meta(step)["progress"]["pending_row"] is None
        if is_finished and recipe.lr != run.recipe(step).lr:
            result = start_training(self.task.project, ["--output_dir", run.folder, *flags])
            result.wait().expect_mistake("has finished with optimizer.lr")
            run.damaged = frozenset(run.damaged & run.checkpoints().keys())
            return
        was_done = sound and run.meta(step)["progress"]["outcome"]
        self.launch(run, recipe, flags, step, ending, when)
        assert not was_done or step in run.checkpoints()  # its result has been reported

    # ---- Training ----

    @initialize(ending=ENDINGS, when=ANY)
    def first_run(self, ending, when):
        self.new_run(0, 4, ending, when)

    @rule(seed=st.integers(0, 2), keep=st.sampled_from([2, 4, 9]), ending=ENDINGS, when=ANY)
    def new_run(self, seed, keep, ending, when):
        MOVES["new run"] += 1
        self.runs.append(run := Model(self.new_folder()))
        flags = ["--task.name", self.task.name, *FLAGS, "--steps", 12, "--optimizer.lr", 0.3]
        flags += ["--seed", seed, "--keep_checkpoints", keep, "--best_metric", "loss"]
        self.launch(run, Recipe(seed, 0.3, 12), flags, 0, ending, when)

    @rule(number=ANY, ending=ENDINGS, when=ANY)
    def resume(self, number, ending, when):
        self.go_on(self.pick(number, f"resume, {ending}"), ending, when)

    @rule(number=ANY, steps=st.sampled_from([17, 24, 7]), ending=ENDINGS, when=ANY)
    def change_the_length(self, number, steps, ending, when):
        self.go_on(self.pick(number, "change the length"), ending, when, steps=steps)

    @rule(number=ANY, lr=RATES, ending=ENDINGS, when=ANY)
    def change_the_rate(self, number, lr, ending, when):
        self.go_on(self.pick(number, "change the rate"), ending, when, lr=lr)

    @rule(number=ANY, metric=st.sampled_from(["size", "loss"]), ending=ENDINGS, when=ANY)
    def change_the_metric(self, number, metric, ending, when):
        run = self.pick(number, "change the metric")
        run.metrics = run.metrics | {metric}
        self.go_on(run, ending, when, flags=["--best_metric", metric])

    @rule(number=ANY, which=ANY, lr=st.none() | RATES, ending=ENDINGS, when=ANY)
    def branch(self, number, which, lr, ending, when):
        parent = self.pick(number, "branch")
        if not (on_disk := parent.checkpoints()):
            return
        step = list(on_disk)[-1 - which % len(on_disk)]
        recipe = parent.recipe(step)
        flags = ["--branch_from", on_disk[step], *(["--optimizer.lr", lr] if lr else [])]
        run = replace(parent, folder=self.new_folder(), notes=frozenset(), damaged=frozenset())
        if step in parent.damaged or (lr not in (None, recipe.lr) and step >= recipe.steps):
            result = start_training(self.task.project, [*flags, "--output_dir", run.folder]).wait()
            result.expect_mistake("damaged" if step in parent.damaged else "nothing left to train")
            assert not run.folder.exists()
            return
        self.runs.append(run)
        run.has_all_it_saved = parent.has_all_it_saved and step == max(on_disk)
        self.launch(run, recipe._replace(lr=lr or recipe.lr), flags, step, ending, when)
        if lr not in (None, recipe.lr) and (newest := max(run.checkpoints())) > step:
            assert (run.meta(newest)["progress"]["best_step"] or newest) > step  # not the parent's

    @rule(number=ANY, lr=st.none() | RATES)
    def repeat_from_its_settings(self, number, lr):
        parent = self.pick(number, "repeat from config.yaml")
        if parent.asked:
            self.runs.append(run := Model(self.new_folder(), metrics=parent.metrics))
            flags = ["--config", parent.folder / "config.yaml", "--branch_from", "null"]
            flags += ["--optimizer.lr", lr] if lr else []
            self.launch(run, parent.asked._replace(lr=lr or parent.asked.lr), flags, 0, "finish", 0)

    @rule(number=ANY)
    def start_from_its_weights(self, number):
        parent = self.pick(number, "init_from")
        if parent.checkpoints() and (step := parent.best()[1]) and step not in parent.damaged:
            flags = ["--task.name", self.task.name, *FLAGS, "--steps", 1, "--eval_at_start"]
            flags += ["--init_from", parent.folder, "--output_dir", run := self.new_folder()]
            start_training(self.task.project, flags).wait().expect()
            assert rows(run)[0]["val/loss"] == parent.score(step, "loss")
            shutil.rmtree(run)

    # ---- What people do to folders ----

    @rule(number=ANY, count=st.integers(1, 3))
    def roll_back(self, number, count):
        run = self.pick(number, "roll back")
        for step in list(run.checkpoints())[-count:]:
            while path := run.checkpoints().get(step):
                run.notes -= {note.name for note in path.glob("note_*")}
                shutil.rmtree(path)
            run.damaged -= {step}
            run.has_all_it_saved = False

    @rule(number=ANY, links=st.sampled_from(["kept", "followed", "dropped", "stale", "alone"]))
    def copy(self, number, links):
        run = self.pick(number, f"copy, links {links}")
        copy = replace(run, folder=self.new_folder())
        shutil.copytree(run.folder, copy.folder, symlinks=True)
        directory = copy.folder / "checkpoints"
        for link in (path for path in (directory / "best", directory / "latest") if path.exists()):
            if link.is_symlink() and links != "kept":
                target = link.resolve()
                link.unlink()
                if links in ("followed", "alone"):
                    shutil.copytree(target, link)
                elif links == "stale":
                    link.symlink_to(min(directory.glob("step_????????")).name)
        if links == "alone":
            for path in directory.glob("step_*"):
                shutil.rmtree(path)
            copy.notes = frozenset(note.name for note in copy.folder.rglob("note_*"))
            copy.damaged &= copy.checkpoints().keys()
            copy.damaged, copy.has_all_it_saved = frozenset(copy.damaged), False
        self.runs.append(copy)

    @rule(number=ANY)
    def move(self, number):
        run = self.pick(number, "move")
        run.folder = run.folder.rename(self.new_folder())

    @rule(number=ANY, which=ANY, name=st.sampled_from(["model.pt", "trainer.pt"]))
    def damage_a_checkpoint(self, number, which, name):
        run = self.pick(number, "damage a checkpoint")
        if on_disk := list(run.checkpoints()):
            step = on_disk[-1 - which % len(on_disk)]
            for path in (run.folder / "checkpoints").glob("*/meta.json"):  # and each copy of it
                if json.loads(path.read_text() or "{}").get("step") == step:
                    zero_some_bytes(path.with_name(name))
            run.damaged |= {step}
            run.has_all_it_saved = False

    @rule(number=ANY, share=st.sampled_from([0, 0.03, 0.5, 0.9]))
    def cut_the_config(self, number, share):
        run = self.pick(number, "cut config.yaml")
        if run.checkpoints():
            file = run.folder / "config.yaml"
            os.truncate(file, int(share * file.stat().st_size))
            run.asked = None

    @rule(number=ANY, which=ANY)
    def leave_a_note(self, number, which):
        run = self.pick(number, "leave a note")
        places = [*run.checkpoints().values(), run.folder]
        name = f"note_{next(self.names)}"
        (places[which % len(places)] / name).write_text(name)
        run.notes |= {name}

    # ---- Reading ----

    @rule(number=ANY)
    def evaluate(self, number):
        run = self.pick(number, "evaluate")
        before = files(self.root)
        result = script(self.task.project, "evaluate.py", run.folder)
        assert files(self.root) == before
        if not run.checkpoints():
            result.expect_mistake("neither a checkpoint nor a run that has one")
            return
        step = run.best()[1] or max(run.checkpoints())
        if step in run.damaged:
            result.expect_mistake("damaged")
        else:
            score = json.loads(result.expect_clean().output.splitlines()[-1])["loss"]
            assert score == run.score(step, "loss")

    @rule()
    def compare(self):
        MOVES["compare"] += 1
        each, means = read_tables(self.task.project, self.root)
        assert each.keys() == {run.folder.name for run in self.runs}
        scores = defaultdict(dict)
        for run in (run for run in self.runs if run.checkpoints()):
            row, step = each[run.folder.name], max(run.checkpoints())
            metric, best = run.best()
            assert (row["step"], row["best step"]) == (str(step), str(best or ""))
            assert best is None or float(row["best"]) == run.score(best, metric)
            length = max(run.recipe(step).steps, run.asked.steps if run.asked else 0)
            is_evaluated = run.meta(step)["progress"]["pending_row"] is None
            assert (row["state"] == "done") == (step >= length and is_evaluated), row
            if "optimizer.lr" in row:
                assert rates_in(row["optimizer.lr"], step) == [r.lr for r in run.trail[:step]]
            if row["state"] == "done" and best and "not in the mean" not in row.get("notes", ""):
                shown = tuple(row[key] for key in row if key in means[0])
                assert run.trail[0].seed not in scores[shown]
                scores[shown][run.trail[0].seed] = (float(row["best"]), run.trail[:step])
        for seeds in scores.values():
            assert len({tuple(r[1:] for r in trail) for _, trail in seeds.values()}) == 1
        expected = [statistics.fmean(best for best, _ in s.values()) for s in scores.values()]
        assert sorted(float(row["mean"]) for row in means if row["mean"]) == sorted(expected)
        columns = ("count", "unfinished", "no result", "copies")
        assert sum(int(row[key]) for row in means for key in columns) == len(self.runs)

    @invariant()
    def weights_and_notes_are_whole(self):
        for run in self.runs:
            assert {note.read_text() for note in run.folder.rglob("note_*")} >= run.notes
            for step, path in run.checkpoints().items():
                if step not in run.damaged:
                    expected = twin(run.trail[:step])[0]
                    saved = torch.load(path / "model.pt")
                    torch.testing.assert_close(saved, expected, rtol=1e-3, atol=1e-4)
                progress = run.meta(step)["progress"]
                if progress["best_step"]:
                    score = run.score(progress["best_step"], progress["best_metric"])
                    assert progress["best_value"] == score


def check_folder(run, step):
    """After a start that has ended in good order."""
    progress, directory = run.meta(step)["progress"], run.folder / "checkpoints"
    steps = list(range(1, step + (progress["pending_row"] is None)))
    assert [row["step"] for row in rows(run.folder)] == steps
    assert not steps or tensorboard_steps(run.folder, "train/lr") == steps
    evaluated = {row["step"]: row for row in rows(run.folder) if "val/loss" in row}
    assert evaluated.keys() >= set(steps[EVAL_EVERY - 1 :: EVAL_EVERY])
    for each, row in evaluated.items():
        assert row["val/loss"] == run.score(each, "loss")

    metric, best = run.best()
    assert os.readlink(directory / "latest") == f"step_{step:08d}"
    assert progress["best_step"] == best or not run.has_all_it_saved
    if best is None:
        assert not os.path.lexists(directory / "best")
    else:
        assert os.readlink(directory / "best") == f"step_{best:08d}"
    own = run.meta(step)["history"]["first_own_step"]
    evaluated = {each: row for each, row in evaluated.items() if each >= own}
    if evaluated and run.has_all_it_saved and run.metrics == {metric}:
        assert best == min(evaluated, key=lambda each: evaluated[each][f"val/{metric}"])


def count_starts(folder):
    starts = folder / "starts.jsonl"
    return len(starts.read_text().splitlines()) if starts.exists() else 0


def rates_in(text, steps):
    """Each step's, from `0.3, 0.1 from step 4`."""
    rates = []
    for rate, since in re.findall(r"([\d.]+)(?: from step (\d+))?", text):
        since = int(since or 0)
        rates[since:] = [float(rate)] * (steps - since)
    return rates


@pytest.mark.slow
def test_whatever_people_do_every_figure_is_its_twins(own_task):
    task = own_task(METHODS)

    @seed(int(os.environ.get("STORY_SEED", 0)))
    class Seeded(Life):
        def __init__(self):
            super().__init__(task)

    Seeded.TestCase.settings = settings(
        max_examples=int(os.environ.get("STORIES", 4)),
        stateful_step_count=25,
        phases=[Phase.generate],  # shrinking would start thousands of runs
    )
    Seeded.TestCase().runTest()
    print(f"\n{MOVES.total()} moves: {dict(sorted(MOVES.items()))}")
