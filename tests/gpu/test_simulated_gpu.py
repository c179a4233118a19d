"""The simulated GPU catches what passes on a CPU."""

import pytest

from support.faults import set_constant
from support.gpus import only_simulated, see_gpus

pytestmark = [pytest.mark.gpu, only_simulated]
ON_GPU = ["--device", "cuda", "--num_workers", 0]


def test_a_tensor_on_the_wrong_device_is_caught(own_task, run, tmp_path):
    task = own_task("""
    def loss(self, model, batch, step):
        return F.cross_entropy(model(batch[0]), batch[1], torch.ones(3), reduction="sum"), {}
    """)
    task.train(tmp_path / "on_the_cpu").expect()
    assert "on the same device" in task.train(run, *ON_GPU, before=[see_gpus(1)]).expect(1).output


def _never_wait():
    set_constant("engine.loop.async_reads.Moment.wait", lambda moment: None)


def test_a_read_that_comes_too_early_is_caught(own_task, run, tmp_path):
    task = own_task()
    task.train(tmp_path / "on_the_cpu", before=[_never_wait]).expect()
    task.train(tmp_path / "waits", *ON_GPU, before=[see_gpus(1)]).expect()
    output = task.train(run, *ON_GPU, before=[see_gpus(1), _never_wait]).expect(1).output
    assert "is not finite" in output
