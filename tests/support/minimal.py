"""A project of `task=minimal`, with a model that is small enough for many runs."""

from support.faults import before_call
from support.processes import start_training
from support.projects import generate

# Four micro-batches a step, and a last validation batch that is not full.
SMALL = [
    *("--task.model", "test_resnet", "--steps", 9, "--batch_size", 24, "--micro_batch_size", 6),
    *("--log_every", 2, "--eval_every", 5, "--save_every", 3, "--device", "cpu"),
]


class Minimal:
    def __init__(self, folder, **answers):
        self.project = generate(folder, task="minimal", **answers)

    def edit(self, *edits):
        source = (self.project / "train.py").read_text()
        for old, new in edits:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (self.project / "train.py").write_text(source)
        return self

    def start(self, run, *flags, ranks=None, before=()):
        return start_training(self.project, ["--output_dir", run, *flags], ranks, before)

    def train(self, run, *flags, **options):
        return self.start(run, *SMALL, *flags, **options).wait()

    def resume(self, run, *flags, **options):
        return self.start(run, *flags, **options).wait()


def in_update(number, *actions):
    """In the n-th update of this start."""
    return before_call("utils.clipping.dispatch_clip_grad", number, *actions)
