"""--check on a GPU: no false alarm, no crash, and the real faults still found."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.faults import set_constant
from support.gpus import see_gpus
from support.projects import meta

pytestmark = pytest.mark.gpu


def _try_few_sizes():
    set_constant("engine.checks.largest_batch.LARGEST_TRIED", 4)


QUICK_CHECK = [see_gpus(1), _try_few_sizes]

PADDED = """
    def build_dataset(self, split):
        inputs, labels = points(split)
        return [(x.expand(1 + n % 23, -1), y) for n, (x, y) in enumerate(zip(inputs, labels))]

    def collate(self, samples):
        inputs = nn.utils.rnn.pad_sequence([x for x, _ in samples], batch_first=True)
        inputs = F.pad(inputs, (0, 0, 0, {fixed} * (23 - inputs.shape[1])))
        return inputs, torch.stack([y for _, y in samples])

    def logits(self, model, inputs):
        is_real = inputs.any(2, keepdim=True)
        {dropout}
        return (model(inputs) * is_real).sum(1)

    def loss(self, model, batch, step):
        logits = self.logits(model, batch[0])
        return F.cross_entropy({logits}, batch[1], reduction="sum"), {{}}

    def evaluate(self, model, batch):
        return {{"loss": F.cross_entropy(model(batch[0][:, 0]), batch[1], reduction="sum")}}
"""
ON_ALL = "inputs = F.dropout(inputs, 0.3)"
ON_REAL_TOKENS = "inputs = inputs.masked_scatter(is_real, F.dropout(inputs[is_real[..., 0]], 0.3))"


@pytest.mark.parametrize(
    ("fixed", "dropout"), [(0, ON_ALL), (1, ON_REAL_TOKENS)], ids=["padded", "unpadded inside"]
)
def test_dropout_on_unequal_batches_is_no_coupling(own_task, run, fixed, dropout):
    task = own_task(PADDED.format(fixed=fixed, dropout=dropout, logits="logits"))
    task.train(run, "--device", "cuda", "--check", before=QUICK_CHECK).expect_clean()


def test_coupling_is_still_found_beside_dropout(own_task, run):
    contrastive = "torch.cat([logits, logits[:, :1] * logits[:, 0]], 1) / 99"
    task = own_task(PADDED.format(fixed=1, dropout=ON_ALL, logits=contrastive))
    result = task.train(run, "--device", "cuda", "--check", before=QUICK_CHECK)
    result.expect_mistake("grows faster than its batch", "JointTask")


def test_a_joint_loss_with_dropout_passes(own_task, run):
    task = own_task("""
    def encode(self, model, batch):
        return {"z": F.dropout(model(batch[0]), 0.2)}

    def joint_loss(self, encoded, step):
        z = encoded["z"]
        return -(z @ z.roll(1, 1).T).log_softmax(1).diagonal().sum(), {}
    """)
    flags = ["--device", "cuda", "--deterministic", "--optimizer.name", "muon", "--check"]
    task.train(run, *flags, before=QUICK_CHECK).expect_clean()


def test_a_task_may_use_the_newer_switches_of_tf32(own_task, run):
    task = own_task("""
    def setup(self, device):
        torch.backends.cuda.matmul.fp32_precision = "ieee"
        torch.backends.cudnn.conv.fp32_precision = "ieee"

    def after_update(self, model, step):
        assert torch.backends.cudnn.rnn.fp32_precision == "tf32"
    """)
    task.train(run, "--device", "cuda", "--steps", 5, before=[see_gpus(1)]).expect_clean()
    assert meta(run)["reference"]["val"]


def _have_little_memory():
    share = 2**28 / torch.cuda.get_device_properties(0).total_memory
    set_constant("engine.checks.largest_batch.SHARE_OF_THE_MEMORY", share)


def test_the_check_finds_the_largest_micro_batch(own_task, run):
    task = own_task("""
    def loss(self, model, batch, step):
        torch.empty(len(batch[0]), 10 * 2**20, dtype=torch.uint8, device=batch[0].device)
        return super().loss(model, batch, step)
    """)
    before = [see_gpus(1), _have_little_memory]
    output = task.train(run, "--device", "cuda", "--check", before=before).expect().output
    assert "--micro_batch_size 16." in output


class _NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            assert not (tensor.is_cuda and tensor.dtype == torch.float64), operation
        return result


def _stand_in_for_a_mac():
    torch.Tensor.is_mps = property(lambda tensor: tensor.is_cuda)
    _NoFloat64().__enter__()


def test_a_bitwise_run_needs_no_float64_on_a_macs_gpu(train, run):
    flags = ["--task.model_args", "{widths: [4, 8, 8]}", "--steps", 2, "--batch_size", 8]
    flags += ["--device", "cuda", "--bitwise", "--ema_decay", 0.9, "--num_workers", 0]
    train(run, *flags, before=[see_gpus(1), _stand_in_for_a_mac]).expect()
