"""Generate the project that a benchmark drives, and run it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

TEMPLATE = Path(__file__).resolve().parent.parent


def generate_project(folder: Path, template: Path = TEMPLATE, /, **answers: str) -> Path:
    command = [
        sys.executable,
        "-Pm",
        "cookiecutter",
        str(template),
        "--no-input",
        "-o",
        str(folder),
    ]
    command += [f"{name}={answer}" for name, answer in answers.items()]
    subprocess.run([*command, "project_slug=project"], check=True, stdout=subprocess.DEVNULL)
    return folder / "project"


def generate_at(commit: str, folder: Path, /, **answers: str) -> Path:
    """A project from the template as it was at that commit."""
    archive = folder / f"{commit}.zip"
    command = ["git", "archive", "--prefix", "template/", "-o", str(archive), commit]
    subprocess.run(command, cwd=TEMPLATE, check=True)
    return generate_project(folder / commit, archive, **answers)


def write_tokenizer(folder: Path, vocabulary: int, chat_template: str | None = None) -> Path:
    """Of made-up words, for a model of a real one's size without a download."""
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({f"w{n}": n for n in range(vocabulary)}, unk_token="w0"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = AddedToken("w1", single_word=True, special=True)  # and so not the start of w10
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=end)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def start(project: Path, run: Path, *flags: object, processes: int = 1) -> subprocess.Popen[bytes]:
    launcher = [sys.executable, "train.py"] if processes == 1 else ["scripts/torchrun.sh"]
    environment = os.environ | {"NPROC": str(processes), "PYTHON": sys.executable}
    command = [*launcher, *map(str, flags), "--output_dir", str(run), "--quiet"]
    return subprocess.Popen(command, cwd=project, env=environment)


def train(project: Path, run: Path, *flags: object, processes: int = 1) -> list[dict[str, Any]]:
    """The rows of the run's metrics.jsonl."""
    if status := start(project, run, *flags, processes=processes).wait():
        sys.exit(status)
    return read_rows(run)


def read_rows(run: Path) -> list[dict[str, Any]]:
    """Those that are whole so far."""
    file = run / "metrics.jsonl"
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []
