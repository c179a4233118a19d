"""An edit of the loop in train.py is right, or it stops the run."""

import json

import pytest

from support.projects import generate, meta, script, trainer
from support.tasks import OwnTask

LOAD, END = "    run.load_checkpoint(state)", "            run.end_step(grad_norm)"
MAKE = "    swa = torch.optim.swa_utils.AveragedModel(model)\n"
UPDATE = (END, f"            swa.update_parameters(model)\n{END}")
EVALUATE = ("evaluated = ema.module if ema else model", "evaluated = swa.module")
NAN_IN_STEP_5 = """
def loss(self, model, batch, step):
    loss, terms = super().loss(model, batch, step)
    return loss * (torch.nan if step == 4 else 1), terms
"""


def edited(folder, *edits, methods="pass"):
    project = generate(folder, task="custom")
    source = (project / "train.py").read_text()
    for old, new in [("from config import", "import torch\nfrom config import"), *edits]:
        assert source.count(old) == 1
        source = source.replace(old, new)
    (project / "train.py").write_text(source)
    return OwnTask(project, methods)


def test_added_state_is_saved_as_it_was_before_a_bad_gradient(tmp_path, run):
    save = (LOAD, f"{MAKE}    state['swa'] = swa\n{LOAD}")
    task = edited(tmp_path, save, UPDATE, methods=NAN_IN_STEP_5)
    task.train(run, "--log_every", 9, "--eval_every", 9).expect(1)
    assert trainer(run)["swa"]["n_averaged"] == meta(run)["step"] == 4


def test_the_evaluated_model_is_the_one_that_the_scripts_take(tmp_path, run):
    task = edited(tmp_path / "lost", (LOAD, MAKE + LOAD), UPDATE, EVALUATE)
    task.train(tmp_path / "refused").expect_mistake("state['ema']")
    save = (LOAD, f"{MAKE}    state |= dict(swa=swa, ema=swa.module)\n{LOAD}")
    task = edited(tmp_path, save, UPDATE, EVALUATE)
    task.train(run).expect_clean()
    loss = json.loads(script(task.project, "evaluate.py", run).expect().output.splitlines()[-1])
    assert loss["loss"] == pytest.approx(meta(run)["progress"]["best_value"], rel=1e-5)


def test_a_second_loss_for_a_micro_batch_is_refused(tmp_path, run):
    task = edited(tmp_path, (END, f"            run.log_loss(loss * 0, dict(seven=7))\n{END}"))
    task.train(run).expect_mistake("twice for a micro-batch")
