import multiprocessing
import resource

import pytest
import torch

from utils.storage.background import BackgroundWriter


@pytest.mark.parametrize("size", [0, 3, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_copy_has_the_values_layout_and_ties_of_its_state(size, dtype):
    weight = torch.randn(size, size, 3, 3).round().to(dtype, memory_format=torch.channels_last)
    state = {"weight": weight, "tied": weight.detach(), "gaps": weight[::2], "step": torch.ones(())}
    expected = {name: tensor.clone() for name, tensor in state.items()}
    copied = BackgroundWriter().copy(state)
    weight.zero_()
    torch.testing.assert_close(copied, expected, rtol=0, atol=0)
    assert copied["weight"].stride() == weight.stride() and copied["tied"] is copied["weight"]


def test_a_loader_worker_does_not_make_the_next_copy_take_new_memory():
    def page_faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    state, writer = {"weight": torch.randn(1 << 24)}, BackgroundWriter()
    writer.copy(state)
    fork = multiprocessing.get_context("fork")
    done = fork.Event()
    (worker := fork.Process(target=done.wait, daemon=True)).start()
    before = page_faults()
    writer.copy(state)
    faults = page_faults() - before
    done.set()
    worker.join()
    assert faults < 0.1 * state["weight"].nbytes / resource.getpagesize()
