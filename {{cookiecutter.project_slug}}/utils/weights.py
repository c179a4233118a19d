"""Start a new run from the weights of another run, a checkpoint or a state-dict file."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from utils.checkpoint import resolve_checkpoint
from utils.errors import UsageError
from utils.parallel import trans_state_dict

log = logging.getLogger(__name__)


def load_weights(model: nn.Module, path: Path | str) -> None:
    """Load the tensors that fit by name and shape, and report the rest. A run gives its best."""
    file = _find_file(Path(path))
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # other formats, broken files and pickled code all end here
        raise UsageError(f"{file} is not a state dict that torch can load safely.") from error
    for key in ("model", "state_dict"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    items = content.items() if isinstance(content, Mapping) else []
    found = trans_state_dict({str(key): value for key, value in items if isinstance(value, Tensor)})

    own = model.state_dict()
    fitting = {k: v for k, v in found.items() if k in own and own[k].shape == v.shape}
    if not any(value.ndim for value in fitting.values()):
        raise UsageError(f"no weight in {file} fits this model by name and shape.")
    model.load_state_dict(fitting, strict=False)
    log.info("Loaded %d of the model's %d tensors from %s", len(fitting), len(own), file)
    for what, keys in [
        (
            "Of another shape there, so left as they were",
            own.keys() & found.keys() - fitting.keys(),
        ),
        ("Missing there, so left as they were", own.keys() - found.keys()),
        ("Not in the model, so ignored", found.keys() - own.keys()),
    ]:
        if keys:
            more = f" and {len(keys) - 6} more" if len(keys) > 6 else ""
            log.warning("%s: %s%s", what, ", ".join(sorted(keys)[:6]), more)


def _find_file(path: Path) -> Path:
    for candidate in (path / "checkpoints/best", path / "checkpoints/latest", path):
        candidate = resolve_checkpoint(candidate)
        file = candidate / "model.pt" if candidate.is_dir() else candidate
        if file.is_file():
            return file
    raise UsageError(f"{path} is neither a run with a checkpoint, a checkpoint nor a file.")
