"""Refuse a setting or a task's method that the running loop would pass over in silence.

An edited train.py stays as it is through `cruft update`, while the settings around it grow. So the
loop is judged by its code: what it carries out, it names. Imports no torch unless the loop is old.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from config import Config
from utils.errors import UsageError

# A method that a task may have, and the name that a loop which calls it has in its code.
TASK_METHODS = {
    "validation_splits": "validation_splits",
    "build_optimizer": "build_optimizer",
    "build_scheduler": "build_scheduler",
    "extra_state": "extra_state",
    "joint_loss": "choose_passes",
}


def settings_in_use(cfg: Config) -> Iterator[tuple[str, str]]:
    """Each as its flag, with the name that a loop which carries it out has in its code."""
    if cfg.overfit:
        yield "--overfit", "overfit"
    if cfg.unfreeze_at:
        yield "--unfreeze_at", "unfreeze_at"
    if cfg.scheduler.name == "plateau":
        yield "--scheduler.name plateau", "after_evaluation"
    if cfg.optimizer.name not in ("adamw", "sgd"):
        yield f"--optimizer.name {cfg.optimizer.name}", "choose_recipe"
    if cfg.bitwise:
        yield "--bitwise", "keep_stream_order"
    if cfg.compile and cfg.compile_mode != "default":
        yield "--compile_mode", "compile_task"
    if cfg.peak_tflops:
        yield "--peak_tflops", "create_speedometer"
    if cfg.branch_from:
        yield "--branch_from", "find_start"
    if cfg.init_key:
        yield "--init_key", "init_key"
    if cfg.keep_every:
        yield "--keep_every", "create_saver"
    if cfg.checkpoint_format == "sharded":
        yield "--checkpoint_format sharded", "create_saver"
    if cfg.shard_size and cfg.parallel == "fsdp":
        yield "--shard_size", "choose_sharding"
    if cfg.nonfinite == "skip":
        yield "--nonfinite skip", "create_guard"
    if cfg.best_metric != cfg.saved.get("best_metric", cfg.best_metric):
        yield "a new --best_metric on a resume", "revise_progress"


def check_loop(loop: Path, cfg: Config) -> None:
    names = _names_in(loop)
    missing = [(flag, name) for flag, name in settings_in_use(cfg) if name not in names]
    uncalled = {method: name for method, name in TASK_METHODS.items() if name not in names}
    if uncalled:
        from tasks.base import Task, find_task_class

        task = find_task_class(cfg.task.name)
        for method, name in uncalled.items():
            is_overridden = getattr(task, method, None) is not getattr(Task, method, None)
            if is_overridden and method not in cfg.task.unneeded_methods():
                missing.append((f"{task.__name__}.{method}()", name))
    if missing:
        features, needed = zip(*missing, strict=True)
        raise UsageError(
            f"{loop.name} does not carry out {', '.join(features)}. Do without, or take over the "
            f"lines of the template's train.py that use {', '.join(needed)}. If your loop has "
            f"another way, delete the entry in {Path(__file__).name}."
        )


def _names_in(file: Path) -> set[str]:
    """Those that its code uses. An import or a comment alone does not count."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    variables = {node.id for node in nodes if isinstance(node, ast.Name)}
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return variables | attributes
