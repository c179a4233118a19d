"""Generate the project that a benchmark drives."""

import subprocess
import sys
from pathlib import Path

TEMPLATE = Path(__file__).resolve().parent.parent


def generate_project(folder: Path) -> Path:
    command = [sys.executable, "-m", "cookiecutter", str(TEMPLATE), "--no-input", "-o", str(folder)]
    subprocess.run([*command, "project_slug=project"], check=True, stdout=subprocess.DEVNULL)
    return folder / "project"
