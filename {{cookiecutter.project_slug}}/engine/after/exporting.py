"""Write a model as safetensors, pt2 or ONNX. Each function returns what it loaded back.

`facts` travel in the file, as JSON under the name `facts`.
"""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from tasks.base import Export
from utils.errors import UsageError
from utils.wrappers import is_empty

ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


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


def save_pt2(export: Export, facts: Mapping[str, Any], path: Path) -> Callable[[Tensor], Tensor]:
    with _tracing("pt2"):
        program = torch.export.export(export.module, **_example(export))
        with path.open("wb") as file:
            torch.export.save(program, file, extra_files={"facts": json.dumps(facts)})
        with path.open("rb") as file:
            return torch.export.load(file).module()


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise UsageError(f"--format onnx needs `pip install {' '.join(ONNX_PACKAGES)}`.")


def save_onnx(export: Export, facts: Mapping[str, Any], path: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    with _tracing("onnx"):
        program: Any = torch.onnx.export(
            export.module,
            **_example(export),
            input_names=["input"],
            output_names=["output"],
            dynamo=True,
            verbose=False,
        )
        program.model.metadata_props["facts"] = json.dumps(facts)
        program.save(path)  # weights beyond 2 GB go into a file beside it
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])


def _example(export: Export) -> dict[str, Any]:
    shapes = dict.fromkeys(export.free_axes, torch.export.Dim.DYNAMIC)
    return {"args": (export.make_batch(2),), "dynamic_shapes": (shapes,)}


@contextlib.contextmanager
def _tracing(kind: str) -> Iterator[None]:
    """The exporters print pages about their insides. The comparison afterwards is what counts."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except OSError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(f"this model cannot be exported as {kind}: {cause}") from error
    finally:
        logging.disable(logging.NOTSET)
