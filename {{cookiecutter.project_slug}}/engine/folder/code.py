"""Record the code that a run trains with, and tell by a digest whether its loss was edited."""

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

NOT_THE_METHOD = ("engine", "utils", "tests", "train.py", "config.py", "settings.py", "base.py")


def save_code(run_dir: Path, cfg: Config) -> str:
    """Zip the sources, edits that git has not seen included. It returns the file's name."""
    data = [Path(v).resolve() for v in map(str, vars(cfg.task).values()) if os.path.isdir(v)]
    patterns = ["*.py", "requirements*.txt", "engine/**/*.py", "utils/**/*.py", "scripts/*.py"]
    patterns += [f"tasks/{cfg.task.name}/**/*.{kind}" for kind in ("py", "jinja")]
    found = (file for pattern in patterns for file in PROJECT.glob(pattern) if file.is_file())
    files = {
        file for file in found if not any(PROJECT in d.parents and d in file.parents for d in data)
    }
    names = sorted(str(file.relative_to(PROJECT)) for file in files | set(_imported()))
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


def digest_loss() -> str:
    """Of the task's loss, all that it names in the user's modules, and train.py's backward pass.

    Comments and layout do not count.
    """
    definitions = defaultdict(list)
    for file in sorted(set(_imported())):
        place = file.relative_to(PROJECT)
        if place.parts[0] not in NOT_THE_METHOD and place.name not in NOT_THE_METHOD:
            for name, node in _definitions(ast.parse(file.read_bytes())):
                definitions[name].append(node)
    loops = (
        n for n in ast.walk(ast.parse((PROJECT / "train.py").read_bytes())) if type(n) is ast.For
    )
    texts = {text for text in map(ast.unparse, loops) if ".backward(" in text}
    waiting = [".loss", ".encode", ".joint_loss"]
    while waiting:
        for node in definitions.pop(waiting.pop(), []):
            texts.add(ast.unparse(node))
            waiting += [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
            if not isinstance(node, ast.Assign | ast.AnnAssign):  # which would lead into the data
                waiting += [
                    _name(part) for part in ast.walk(node) if isinstance(part, ast.Attribute)
                ]
    return short_hash(sorted(texts))


def _definitions(module: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """By name, with a dot before that of a method or an attribute."""
    for scope in ast.walk(module):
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
