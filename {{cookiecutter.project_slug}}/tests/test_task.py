"""The rules in tasks/base.py, by the checks of `train.py --check`. A failure gives the cure."""

from engine.checks.losses import check_evaluation, check_loss
from engine.checks.probe import build_probe
from engine.checks.randomness import check_seeding
from engine.checks.state import check_buffers


def assert_none(findings):
    problems = list(findings)
    assert not problems, "\n".join(problems)


def test_the_seed_decides_the_data_and_the_loss(task):
    assert_none(check_seeding(task.settings))


def test_the_loss_is_a_sum(task):
    assert_none(check_loss(build_probe(task.settings)))


def test_the_loss_changes_no_buffer(task):
    assert_none(check_buffers(build_probe(task.settings)))


def test_evaluation_adds_up(task):
    assert_none(check_evaluation(build_probe(task.settings)))
