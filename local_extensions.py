"""The template's Jinja filters: they check the answers and keep users' text as text.

The checks are filters because cookiecutter prints their errors as one line, and a hook's with a
traceback.
"""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cookiecutter.config import BUILTIN_ABBREVIATIONS
from cookiecutter.exceptions import ContextDecodingException
from cookiecutter.repository import expand_abbreviations, is_repo_url, is_zip_file
from jinja2 import Environment
from jinja2.ext import Extension
from slugify import slugify

COUNT = (r"[1-9][0-9]*", "a whole number from 1 up")
INDEX = (r"0|[1-9][0-9]*", "a whole number from 0 up")
# All but control characters, line breaks and bytes that are no text.
PRINTABLE = r"[^\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]"
LINE = (rf"{PRINTABLE}*", "a single line of text")
RULES = {
    "project_name": (rf"(?=.*\S){PRINTABLE}+", "a single line of text that is not empty"),
    "project_slug": (r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", "a folder name of letters, digits, . _ -"),
    "model": (rf"(?!.*\s){PRINTABLE}+", "a model's name, such as resnet18"),
    "nodes": COUNT,
    "gpus_per_node": INDEX,
    "seed": INDEX,
    "cpus_per_task": COUNT,
    "slurm_mem": (r"([0-9]+(?i:[KMGT]B?)?|none)?", "a size such as 64G, or none"),
    "slurm_partition": (r"([\w.+-]+(,[\w.+-]+)*)?", "partition names joined by commas, or empty"),
    "slurm_account": (r"[\w.@+-]*", "an account's name, or empty"),
    "slurm_time": (
        r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}|(?i:infinite|unlimited)",
        "a SLURM time, such as 90, 04:00:00 or 2-00:00:00",
    ),
    "env_setup": LINE,
    "description": LINE,
    "author": LINE,
}
NOT_IN_MINIMAL = {"parallel": ["fsdp"], "optimizer": ["muon"], "tracker": ["wandb", "mlflow"]}

TEMPLATE = Path(__file__).resolve().parent


def check_answers(answers: Mapping[str, Any]) -> str:
    """Check those given so far. cookiecutter.json calls it now and then, to refuse early."""
    for name, (pattern, wording) in RULES.items():
        if name in answers and not re.fullmatch(pattern, str(answers[name])):
            raise ContextDecodingException(
                f"error: {name} must be {wording}, not {answers[name]!r}."
            )
    if answers.get("parallel") == "dp" and int(answers["nodes"]) > 1:
        raise ContextDecodingException("error: parallel=dp works on one node. Choose ddp or auto.")
    for name, values in NOT_IN_MINIMAL.items():
        if answers.get("task") == "minimal" and answers.get(name) in values:
            raise ContextDecodingException(
                f"error: task=minimal has no {name}={answers[name]}. For that, choose task=custom, "
                "classification or language_model."
            )
    return ""


def refuse_to_overwrite(answers: Mapping[str, Any]) -> str:
    """With -f, cookiecutter would write over edited files, and even -s does not stop it."""
    if "_output_dir" not in answers:  # cruft renders into folders of its own
        return ""
    project = Path(answers["_output_dir"], answers["project_slug"])
    if any(path.name != ".git" for path in project.glob("*")):
        raise ContextDecodingException(
            f"error: {project} already holds files; nothing was changed."
        )
    return ""


def slug(name: str) -> str:
    return slugify(name, separator="_", max_length=100) or "my_experiment"


def quoted(text: str) -> str:
    """A YAML string. `jsonify` would cut an emoji into two halves that YAML does not join."""
    return json.dumps(text, ensure_ascii=False)


def markdown(text: str) -> str:
    """Also what would begin a list, a rule or a block of code."""
    text = re.sub(r"([\\`*_\[\]<>#|~&$])", r"\\\1", text.strip())
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", text)


def warning_seconds(time_limit: str) -> int:
    """How long before a SLURM time limit to save: a quarter of it, and five minutes at most."""
    days, _, clock = str(time_limit).rpartition("-")
    if not clock[0].isdigit():
        return 300
    parts = [int(part) for part in clock.split(":")]
    units = [3600, 60, 1] if days or len(parts) == 3 else [60, 1]
    seconds = int(days or 0) * 86400 + sum(p * unit for p, unit in zip(parts, units, strict=False))
    return min(300, max(seconds, 60) // 4) if seconds else 300  # 0 is no limit


def origin(answers: Mapping[str, Any]) -> dict[str, str | None]:
    """Where `cruft update` will find the template, and its commit. A zip has none."""
    place, commit = str(answers.get("_template", "")), None
    if (TEMPLATE / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(TEMPLATE), "rev-parse", "HEAD"]
        commit = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    place = expand_abbreviations(place, BUILTIN_ABBREVIATIONS).removeprefix("git+")
    # A path as typed would be relative to a folder that cookiecutter has left by now.
    is_folder = not is_repo_url(place) and not is_zip_file(place)
    return {"template": str(TEMPLATE) if is_folder else place, "commit": commit}


def own_strings() -> set[str]:
    """Read anew each time, because cruft renders two commits in one process."""
    return {
        *map(str, json.loads((TEMPLATE / "cookiecutter.json").read_text("utf-8")).values()),
        *(path.name for path in TEMPLATE.iterdir()),
        *(hook.read_text("utf-8") for hook in TEMPLATE.glob("hooks/*.py")),
    }


class Filters(Extension):
    """Add no filter: `cruft update` renders the new commit with the old one's filters."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        for function in (
            check_answers,
            refuse_to_overwrite,
            origin,
            slug,
            quoted,
            markdown,
            warning_seconds,
        ):
            environment.filters[function.__name__] = function

    def preprocess(self, source: str, name: str | None, filename: str | None = None) -> str:
        """cookiecutter renders an answer from the command line as if it were one of the defaults.

        Whatever is neither a file of the template nor one of its own strings stays as it is.
        """
        if name is not None or "{" not in source or source in own_strings():
            return source
        return f"{{{{ {source!a} }}}}"
