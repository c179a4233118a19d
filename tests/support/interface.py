"""All that a user's program may lean on. `python interface.py TEMPLATE` prints it as JSON."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

SCRIPTS = ("evaluate.py", "predict.py", "export.py", "compare.py")
BEHIND_THE_SCRIPTS = ("train", "cli", "config", "run_cli", "trained", "preflight")


def answers(template):
    questions = json.loads((template / "cookiecutter.json").read_text())
    return {name: values for name, values in questions.items() if name[0] != "_"}


def flags(script):
    page = subprocess.check_output([sys.executable, script, "--help"], text=True)
    return sorted(set(re.findall(r"^  (--\w+)", page, re.MULTILINE)))


def settings(task):
    """Every key, which is also a flag of train.py, with its default."""
    from cli import GROUPS
    from config import Config
    from tasks.settings import find_settings_class
    from utils.settings import Schema

    schema = Schema(Config, GROUPS | {"task": find_settings_class(task)})
    return schema.values(schema.build({}))


def parameters(function):
    """`[name, kind, default]` for each. A default that is no plain value is only said to exist."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        is_plain = isinstance(parameter.default, int | float | str | tuple | None)
        default = repr(parameter.default) if is_plain else "an object"
        is_required = parameter.default is parameter.empty
        described.append([parameter.name, parameter.kind.name, None if is_required else default])
    return described


def defined_names(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):  # `import x as x` keeps a moved name in its place
            yield from (alias.name for alias in node.names if alias.asname == alias.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (name.id for name in ast.walk(target) if isinstance(name, ast.Name))


def describe(item):
    """The parameters of a function or of a class's own constructor, and None for anything else."""
    if inspect.isfunction(item):
        return parameters(item)
    has_own_constructor = inspect.isclass(item) and vars(item).keys() & {"__init__", "_fields"}
    return parameters(item) if has_own_constructor else None


def signatures():
    files = sorted([*Path("utils").rglob("[a-z]*.py"), *Path("tasks").rglob("[a-z]*.py")])
    modules = [".".join(file.with_suffix("").parts) for file in files]
    found = {}
    for module in map(importlib.import_module, [*BEHIND_THE_SCRIPTS, *modules]):
        for name in defined_names(module):
            if name[0] == "_" or name == "log":
                continue
            item = getattr(module, name)
            found[f"{module.__name__}:{name}"] = describe(item)
            for member in vars(item) if inspect.isclass(item) else ():
                is_field = dataclasses.is_dataclass(item) and member in item.__dataclass_fields__
                if member[0] != "_" and not is_field:
                    found[f"{module.__name__}:{name}.{member}"] = describe(getattr(item, member))
    return found


if __name__ == "__main__":
    import os

    template = Path(sys.argv[1]).resolve()
    os.chdir(template / "{{cookiecutter.project_slug}}")
    sys.path[0] = os.getcwd()
    interface = {
        "answers": answers(template),
        "flags": {script: flags(script) for script in SCRIPTS},
        "settings": {task: settings(task) for task in answers(template)["task"]},
        "signatures": signatures(),
    }
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        + "\n}"
        for title, section in interface.items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
