"""A task's own optimizer, scheduler and extra state."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from engine.options.own_optimizer import adopt_optimizer
from engine.options.own_scheduler import adopt_scheduler
from support.projects import assert_same_run, logged, script, trainer, weights
from utils.errors import UsageError

NO_FLAGS = SimpleNamespace(given=set())
IMPORTS = """
from torch.optim import lr_scheduler as schedules
import timm.optim, timm.scheduler, warnings
warnings.filterwarnings('ignore', 'PlateauLRScheduler is deprecated')

class Growing:
    '''Moves weight decay too, and has no state dict.'''
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0
    def step(self):
        self.steps += 1
        for group in self.optimizer.param_groups:
            group["lr"], group["weight_decay"] = 0.1 / self.steps, 0.1 * self.steps

class SignDescent(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in group["params"]:
                signs = self.state[p].setdefault("signs", torch.zeros_like(p, dtype=torch.int8))
                signs += p.grad.sign().to(torch.int8)
                assert signs.dtype == torch.int8
                p.data -= group["lr"] * signs / group["steps"]
"""
ONE_CYCLE = "schedules.OneCycleLR(optimizer, 0.05, total_steps)"
SCHEDULERS = {
    "one cycle": ONE_CYCLE,
    "recursive": "schedules.CosineAnnealingLR(optimizer, total_steps)",
    "sequence": "schedules.SequentialLR(optimizer, [schedules.LinearLR(optimizer, total_iters=3), "
    "schedules.ExponentialLR(optimizer, 0.8)], [3])",
    "function": "schedules.LambdaLR(optimizer, lambda step: 1 / (step + 1))",
    "plateau": "schedules.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9)",
    "timm": "timm.scheduler.CosineLRScheduler(optimizer, total_steps, warmup_t=2, "
    "t_in_epochs=False)",
    "timm's plateau": "timm.scheduler.PlateauLRScheduler(optimizer, patience_t=1, threshold=0.9, "
    "mode='min')",
    "own": "Growing(optimizer)",
}
OPTIMIZERS = {
    "torch": "torch.optim.NAdam(model.parameters(), settings.lr)",
    "timm": "timm.optim.Lookahead(timm.optim.Lamb(model.parameters()), k=3)",
    "own": "SignDescent(model.parameters(), {'lr': 0.01})",
}


def task_with(own_task, optimizer="None", scheduler="None"):
    methods = f"""
    def build_optimizer(self, model, settings):
        return {optimizer}

    def build_scheduler(self, optimizer, total_steps):
        return {scheduler}
    """
    return own_task(methods, above=IMPORTS)


def rates(run):
    return [row["train/lr"] for row in logged(run)]


def one_cycle(total_steps):
    """The rates and first betas of torch's own loop."""
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps)
    for _ in range(total_steps):
        yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]
        optimizer.step()
        scheduler.step()


@pytest.mark.cross_product
@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_resumes_exactly(own_task, run, tmp_path, name):
    if name == "sequence" and torch.__version__ < "2.11":
        pytest.skip("this torch's SequentialLR warns of its own call")
    task = task_with(own_task, scheduler=SCHEDULERS[name])
    task.train(tmp_path / "unbroken", "--eval_every", 2).expect_clean()
    task.stop_and_resume(run, "--eval_every", 2, at=(2, 7)).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")
    assert len(set(rates(run))) > 2


@pytest.mark.cross_product
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_resumes_exactly(own_task, run, tmp_path, name):
    task = task_with(own_task, OPTIMIZERS[name])
    task.train(tmp_path / "unbroken", ranks=2).expect_clean()
    task.stop_and_resume(run, ranks=2).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.slow
def test_one_cycle_moves_the_rate_and_the_momentum_as_in_torch(own_task, run):
    task = task_with(own_task, scheduler=ONE_CYCLE)
    task.train(run, "--check").expect_clean()
    task.stop_and_resume(run, "--parallel", "fsdp", "--save_every", 1, ranks=2)
    expected_rates, betas = zip(*one_cycle(12), strict=True)
    assert rates(run) == list(expected_rates)
    assert trainer(run, "step_00000011")["optimizer"]["param_groups"][0]["betas"][0] == betas[11]

    assert "as if it had been today's" in task.train(run, "--steps", 20).expect().output
    assert rates(run)[12:] == [rate for rate, _ in one_cycle(20)][12:]


def test_what_the_loop_cannot_drive_leaves_no_run(own_task, run):
    task = task_with(own_task, "torch.optim.LBFGS(model.parameters())")
    task.train(run).expect_mistake("needs a closure")
    assert not run.exists()


def test_an_optimizer_that_the_loop_cannot_drive_is_refused():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    second_order, schedule_free = (torch.optim.SGD(model.parameters()) for _ in range(2))
    second_order.is_second_order, schedule_free.eval = True, print
    for optimizer, words in [
        ([torch.optim.SGD(model.parameters())], "Give one Optimizer"),
        (second_order, "second derivatives"),
        (schedule_free, "swaps the weights"),
        (torch.optim.SGD(model[0].parameters()), "leaves out 2 trainable"),
        (torch.optim.SGD(nn.Linear(1, 1).parameters()), "not the model's"),
    ]:
        with pytest.raises(UsageError, match=words):
            adopt_optimizer(NO_FLAGS, optimizer, model)


def test_a_scheduler_that_the_loop_cannot_drive_is_refused():
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr_scale": 0.5}])
    for scheduler, words in [
        (lambda step: 1, "LambdaLR"),
        (torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max"), "whose direction is 'min'"),
        (torch.optim.lr_scheduler.StepLR(optimizer, 1), "timm's `lr_scale`"),
    ]:
        with pytest.raises(UsageError, match=words):
            adopt_scheduler(NO_FLAGS, scheduler, optimizer, 10, ("loss", "min"))


def test_a_schedule_that_would_undo_layer_decay_is_refused(own_task, run):
    flags = ["--optimizer.layer_decay", 0.5]
    peaks = '[group["lr"] for group in optimizer.param_groups]'
    task_with(own_task, scheduler=ONE_CYCLE).train(run, *flags).expect_mistake(peaks)
    task_with(own_task, scheduler=ONE_CYCLE.replace("0.05", peaks)).train(
        run, *flags
    ).expect_clean()
    groups = trainer(run)["optimizer"]["param_groups"]
    assert {group["max_lr"] for group in groups} == {1e-3, 5e-4, 2.5e-4}


def test_flags_that_the_task_passes_over_are_named(own_task, run):
    task = task_with(own_task, OPTIMIZERS["own"], ONE_CYCLE.replace(")", ", cycle_momentum=False)"))
    output = task.train(run, "--optimizer.lr", 0.5, "--scheduler.name", "wsd").expect().output
    assert "follow --optimizer.lr" in output and "ignores --scheduler.name" in output
    assert "ignores --optimizer.lr" in output


TEACHER = """
    def setup(self, device):
        self.teacher = nn.Linear(8, 1).requires_grad_(False)

    def extra_state(self):
        return {"teacher": self.teacher}

    def after_update(self, model, step):
        self.teacher.weight.zero_()
        self.teacher.bias.fill_(step)

    def evaluate(self, model, batch):
        assert not self.teacher.training
        return {**super().evaluate(model, batch), "taught": self.teacher(batch[0]).sum()}

    def predict(self, model, request):
        assert not self.teacher.training
        yield {"taught": self.teacher(torch.ones(8)).item()}

    def describe_export(self, model):
        from tasks.base import Export
        return Export(self.teacher, lambda size: torch.randn(size, 8))
"""


def test_every_script_restores_the_extra_state(own_task, run, tmp_path):
    task, checkpoint = own_task(TEACHER), run / "checkpoints/latest"
    task.train(run).expect_clean()
    assert "teacher.bias" not in weights(run)
    output = script(task.project, "evaluate.py", checkpoint).expect().output
    assert json.loads(output.splitlines()[-1])["taught"] == 12
    assert "\n12.0" in script(task.project, "predict.py", checkpoint, "x").expect().output
    export = ["--format", "pt2", "--output", tmp_path / "teacher.pt2"]
    script(task.project, "export.py", checkpoint, *export).expect()
    assert torch.export.load(tmp_path / "teacher.pt2").module()(torch.ones(2, 8))[0] == 12


@pytest.mark.cross_product
@pytest.mark.parametrize(
    ("state", "words"),
    [
        ("{'model': nn.Tanh()}", "which is taken"),
        ("{'queue': torch.ones(1)}", "buffer of a module"),
    ],
)
def test_extra_state_that_cannot_be_saved_is_refused(own_task, run, state, words):
    own_task(f"def extra_state(self): return {state}").train(run).expect_mistake(words)
