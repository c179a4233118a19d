"""Keep a frozen base, such as LoRA's, out of checkpoints, and notice when it is another one."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from .errors import UsageError
from .sharding import whole_tensor
from .wrappers import is_empty

DIGEST_KEY = "frozen_base_digest"


@dataclass(frozen=True)
class FrozenBase:
    name: str
    digest: str
    keys: frozenset[str]


def leave_base_out(model: nn.Module, name: str) -> None:
    """From now on, the model's state dict has a digest in place of what is frozen at this moment.

    `build_model` must then load those weights itself, also for a resume.
    """
    named = model.named_parameters(remove_duplicate=False)
    keys = frozenset(key for key, parameter in named if not parameter.requires_grad)
    vars(model)["frozen_base"] = FrozenBase(name, "", keys)
    if not is_empty(model):
        note_digest(model)
    model.register_state_dict_post_hook(_replace_base_by_digest)
    model.register_load_state_dict_pre_hook(_check_digest)
    model.register_load_state_dict_post_hook(_excuse_base)


def note_digest(model: Any) -> None:
    """Of the base as it is now. For a sharded model, every rank must call it."""
    digest = hashlib.sha256()
    for key, parameter in sorted(model.named_parameters()):
        if key in model.frozen_base.keys:
            values = whole_tensor(parameter.detach()).cpu()
            digest.update(values.flatten().view(torch.uint8).numpy().data)
    model.frozen_base = replace(model.frozen_base, digest=digest.hexdigest()[:16])


def frozen_base(model: nn.Module) -> FrozenBase | None:
    return vars(model).get("frozen_base")


def _replace_base_by_digest(model: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    base = model.frozen_base
    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key in base.keys:
            if parameter.requires_grad:
                raise UsageError(f"{key} trains, but is of the frozen base, which is never saved.")
            del state[prefix + key]
    state[prefix + DIGEST_KEY] = torch.tensor(list(bytes.fromhex(base.digest)), dtype=torch.uint8)


def _check_digest(model: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    base, saved = model.frozen_base, state.pop(prefix + DIGEST_KEY, None)
    if saved is not None and (digest := bytes(saved.tolist()).hex()) != base.digest:
        raise UsageError(
            f"these weights were trained on another base: its digest was {digest}, and that of "
            f"{base.name} is {base.digest}. Put the original model back, in the same precision, "
            "or start a new run."
        )


def _excuse_base(model: Any, result: Any) -> None:
    result.missing_keys[:] = [k for k in result.missing_keys if k not in model.frozen_base.keys]
