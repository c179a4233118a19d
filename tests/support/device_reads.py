"""Count, on the CPU, the reads that would make the host wait for a GPU.

A tensor counts as the device's if it comes from a parameter, a buffer or a batch that the loss got.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from support.faults import in_update

READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "__format__", "__contains__"}
READS |= {"__bool__", "__float__", "__int__", "__index__"}
SIZE_FOLLOWS_VALUES = {"nonzero", "masked_select", "unique", "bincount"}


class Reads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.is_on = False
        self.on_device = WeakIdKeyDictionary()

    def mark(self, values):
        self.on_device.update({each: True for each in tree_leaves(values) if torch.is_tensor(each)})

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if name == "to":  # which may take no more than its type from a second tensor
            given = given[:1]
        if not any(
            isinstance(each, torch.nn.Parameter) or each in self.on_device for each in given
        ):
            return result
        if name == "to" and args[1:] == ("cpu",) and kwargs.get("non_blocking"):
            return result.clone()
        has_mask = name == "__getitem__" and any(each.dtype == torch.bool for each in given[1:])
        if name in READS | SIZE_FOLLOWS_VALUES or has_mask:
            print("read:", name, flush=True)
        self.mark(result)
        return result


def watch_reads():
    """Plant it in a run. It prints each read from within step 3 to within step 11."""
    import engine.loop.passes
    from engine.loop.async_reads import Moment

    reads, start_pass, passes = Reads(), engine.loop.passes.start_pass, []

    def marking(step, batch):
        data = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, start_pass(step, batch))
        reads.mark(data)
        passes.append(batch.position)
        return data

    def note(moment, make=Moment.__init__):
        make(moment)
        moment.passes_before = len(passes)

    def wait(moment):
        if reads.is_on and moment.passes_before == len(passes):
            print("read: a wait that leaves the device nothing to do", flush=True)

    def begin():
        reads.is_on = True
        reads.__enter__()

    def end():
        reads.is_on = False
        reads.__exit__(None, None, None)
        print("watched", flush=True)

    engine.loop.passes.start_pass = marking
    Moment.__init__, Moment.wait = note, wait
    in_update(3, begin)()
    in_update(11, end)()
