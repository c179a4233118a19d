"""A run saves by the clock too."""

from support.projects import TINY, saved_steps


def _an_hour_passes_in_update_3_on_rank_1():
    import os
    import time

    from support.faults import in_update

    def jump(monotonic=time.monotonic):
        time.monotonic = lambda: monotonic() + 3600

    if os.environ["RANK"] == "1":
        in_update(3, jump)()


def test_an_old_checkpoint_is_followed_by_a_new_one(train, run):
    flags = [*TINY, "--steps", 9, "--eval_every", 9]
    train(run, *flags, ranks=2, before=[_an_hour_passes_in_update_3_on_rank_1]).expect()
    assert saved_steps(run) == [4, 9]
