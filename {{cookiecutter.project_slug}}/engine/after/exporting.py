"""Write a model as safetensors, pt2 or ONNX. Each function returns what it loaded back.

`facts` travel in the file, as JSON under the name `facts`.
"""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from utils.errors import UsageError
from utils.sharding import is_empty

ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


class Untraceable(Exception):
    """The model does what the format cannot hold."""


def save_safetensors(
    model: nn.Module, blank: nn.Module, facts: Mapping[str, Any], path: Path
) -> nn.Module:
    state, seen = {}, set()
    for key, value in model.state_dict().items():  # the format takes no tied or channels-last one
        state[key] = (value.clone() if value.untyped_storage() in seen else value).contiguous()
        seen.add(value.untyped_storage())
    safetensors.torch.save_file(state, path, {"format": "pt", "facts": json.dumps(facts)})
    blank.load_state_dict(safetensors.torch.load_file(path), assign=is_empty(blank))
    return blank


def save_pt2(
    model: nn.Module,
    example: Tensor,
    free_axes: Sequence[int],
    facts: Mapping[str, Any],
    path: Path,
) -> Callable[[Tensor], Tensor]:
    with _tracing():
        program = torch.export.export(model, (example,), dynamic_shapes=_shapes(free_axes))
        with path.open("wb") as file:
            torch.export.save(program, file, extra_files={"facts": json.dumps(facts)})
        with path.open("rb") as file:
            return torch.export.load(file).module()


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise UsageError(f"--format onnx needs `pip install {' '.join(ONNX_PACKAGES)}`.")


def save_onnx(
    model: nn.Module,
    example: Tensor,
    free_axes: Sequence[int],
    facts: Mapping[str, Any],
    path: Path,
) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    with _tracing():
        program: Any = torch.onnx.export(
            model,
            (example,),
            dynamic_shapes=_shapes(free_axes),
            input_names=["input"],
            output_names=["output"],
            dynamo=True,
            verbose=False,
        )
        program.model.metadata_props["facts"] = json.dumps(facts)
        program.save(path)  # weights beyond 2 GB go into a file beside it
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])


def _shapes(free_axes: Sequence[int]) -> tuple[dict[int, Any]]:
    return (dict.fromkeys(free_axes, torch.export.Dim.DYNAMIC),)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The exporters print pages about their insides. The comparison afterwards is what counts."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        raise Untraceable(str(cause).strip().partition("\n")[0]) from error
    finally:
        logging.disable(logging.NOTSET)
