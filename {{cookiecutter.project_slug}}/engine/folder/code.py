"""Record the code that a run trains with, and tell by digests whether it was edited."""

import ast
import io
import os
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from config import Config
from engine.folder.run_dir import PROJECT
from utils.files import short_hash, write_atomically

SAVED = (
    *("*.py", "engine/**/*.py", "utils/**/*.py", "scripts/*.py"),
    *("requirements*.txt", "pyproject.toml", "uv.lock"),
)
NOT_THE_METHOD = ("engine", "utils", "tests", "train.py", "config.py", "settings.py", "base.py")


def save_code(run_dir: Path, cfg: Config) -> str:
    """Zip the sources, edits that git has not seen included. It returns the file's name."""
    patterns = [*SAVED, f"tasks/{cfg.task.name}/**/*.py", f"tasks/{cfg.task.name}/**/*.jinja"]
    files = {file for pattern in patterns for file in PROJECT.glob(pattern) if file.is_file()}
    for folder in filter(os.path.isdir, map(str, vars(cfg.task).values())):
        if PROJECT in (data := Path(folder).resolve()).parents:
            files = {file for file in files if data not in file.parents}
    names = sorted(str(file.relative_to(PROJECT)) for file in files.union(_imported()))
    sources = {name: (PROJECT / name).read_bytes() for name in names if "/." not in f"/{name}"}

    file = run_dir / "code" / f"{short_hash(sources)}.zip"
    if not file.exists():
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, source in sources.items():
                archive.writestr(name, source)
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, content.getvalue())
    return f"code/{file.name}"


def _imported() -> Iterator[Path]:
    """The project's own modules, wherever the user has put them."""
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__") or ""
        is_ours = name.startswith(f"{PROJECT}/") and "site-packages" not in name
        if is_ours and name.endswith(".py") and Path(name).is_file():
            yield Path(name)


def digest_code() -> dict[str, str]:
    """Of the loss, with train.py's backward pass, and of the metrics.

    Each covers all that it names in the user's modules. Comments and type hints do not count.
    """
    definitions = defaultdict(list)
    for file in sorted(set(_imported())):
        place = file.relative_to(PROJECT)
        if place.parts[0] not in NOT_THE_METHOD and place.name not in NOT_THE_METHOD:
            for name, node in _definitions(ast.parse(file.read_bytes())):
                definitions[name].append(node)
    train = ast.parse((PROJECT / "train.py").read_bytes())
    loops = [ast.unparse(node) for node in ast.walk(train) if isinstance(node, ast.For)]
    loss = _sources_behind([".loss", ".encode", ".joint_loss"], dict(definitions))
    loss |= {loop for loop in loops if ".backward(" in loop}
    metrics = _sources_behind([".evaluate", ".summarize"], dict(definitions))
    return {"loss": short_hash(sorted(loss)), "metrics": short_hash(sorted(metrics))}


def _sources_behind(names: list[str], unvisited: dict[str, list[ast.AST]]) -> set[str]:
    sources = set()
    while names:
        for node in unvisited.pop(names.pop(), []):
            sources.add(ast.unparse(node))
            parts = list(ast.walk(node))
            names += [part.id for part in parts if isinstance(part, ast.Name)]
            if not isinstance(node, ast.Assign | ast.AnnAssign):  # which would lead into the data
                names += [_name(part) for part in parts if isinstance(part, ast.Attribute)]
    return sources


def _definitions(module: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """By name, with a dot before that of a method or an attribute."""
    for scope in ast.walk(module):
        if isinstance(scope, ast.arg):
            scope.annotation = None
        elif isinstance(scope, ast.FunctionDef):
            scope.returns = None
        if not isinstance(scope, ast.Module | ast.ClassDef | ast.FunctionDef):
            continue
        scope.body = scope.body[ast.get_docstring(scope) is not None :]
        dot = "" if scope is module else "."
        for node in ast.walk(scope) if isinstance(scope, ast.FunctionDef) else scope.body:
            targets = getattr(node, "targets", [getattr(node, "target", None)])
            for target in targets if isinstance(node, ast.Assign | ast.AnnAssign) else []:
                if isinstance(target, ast.Attribute):
                    yield _name(target), node
                elif isinstance(target, ast.Name) and not isinstance(scope, ast.FunctionDef):
                    yield dot + target.id, node
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node in scope.body:
                yield dot + node.name, node


def _name(attribute: ast.Attribute) -> str:
    """`self.scale` is an attribute, and `losses.focal` may be a module's function."""
    return "." * (ast.unparse(attribute.value) in ("self", "super()")) + attribute.attr
