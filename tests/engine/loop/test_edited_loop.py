"""An edit of the loop in train.py is right, or it stops the run."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.projects import assert_same_run, generate, meta, rows, script, trainer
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


def with_a_probe(folder, wrap=True, saved="probe=probe, probe_optimizer=second, rates=rates"):
    """A linear probe that trains beside the model, with an optimizer and a schedule of its own."""
    make = f"""\
    probe = torch.nn.Linear(8, 3)
    probe = wrap_model(probe, run.parallel) if {wrap} else probe
    second = torch.optim.Adam(probe.parameters())
    rates = torch.optim.lr_scheduler.ExponentialLR(second, 0.9)
    state |= dict({saved})
"""
    update = """\
            probe(batch[0]).square().mean().backward()
            second.step()
            second.zero_grad()
            rates.step()
"""
    return edited(folder, (LOAD, make + LOAD), (END, update + END))


def test_a_module_that_trains_unwrapped_stops_the_check_and_two_processes(tmp_path, run):
    task = with_a_probe(tmp_path, wrap=False)
    task.train(run, "--check").expect_mistake("state['probe'] trains", "wrap_model()")
    task.train(run, ranks=2).expect_mistake("probe.weight differs from process", "wrap_model()")
    cured = with_a_probe(tmp_path / "cured")
    cured.train(run, "--check").expect_clean()
    cured.stop_and_resume(tmp_path / "resumed", ranks=2).expect_clean()
    cured.train(tmp_path / "unbroken", ranks=2).expect_clean()
    ours, theirs = (trainer(tmp_path / name)["probe"] for name in ("resumed", "unbroken"))
    assert ours["weight"].equal(theirs["weight"])


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ("probe=probe, rates=rates", "an optimizer (Adam)"),
        ("second=second, rates=rates", "a module that Adam trains"),
        ("probe=probe, second=second", "the scheduler of Adam"),
    ],
)
def test_what_is_left_out_of_the_state_stops_the_run(tmp_path, run, saved, words):
    with_a_probe(tmp_path, saved=saved).train(run).expect_mistake(words, "into `state`")


def test_run_log_takes_numbers_histograms_and_pictures_at_any_step(tmp_path, run):
    before = """\
            run.log("inside", torch.tensor(run.step + 1))
            run.log("weights", model[0].weight)
"""
    after = """
            if run.step % 5 == 0:
                run.log("fifth", run.step)
                run.log("picture", torch.rand(3, 4, 6))
"""
    task, flags = edited(tmp_path, (END, before + END + after)), ["--log_every", 3]
    task.train(tmp_path / "unbroken", *flags, ranks=2).expect_clean()
    task.stop_and_resume(run, *flags, at=(5, 8), ranks=2)
    assert_same_run(run, tmp_path / "unbroken")
    assert [(row["step"], row["train/inside"]) for row in rows(run)] == [
        (n, n) for n in range(1, 13)
    ]
    assert [row["step"] for row in rows(run) if "train/loss" in row] == [3, 4, 6, 8, 9, 12]
    assert [row["train/fifth"] for row in rows(run) if "train/fifth" in row] == [5, 10]
    events = EventAccumulator(str(run / "tensorboard"), {"histograms": 0}).Reload()
    assert [event.step for event in events.Images("train/picture")] == [5, 10]
    assert [event.histogram_value.num for event in events.Histograms("train/weights")] == [128] * 12
