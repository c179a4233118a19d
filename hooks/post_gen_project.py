"""Remove what was not chosen, set run bits, and say what was made and what comes next."""

import json
import re
import shlex
import shutil
from pathlib import Path

# tojson escapes apostrophes, so no answer can end this string.
ANSWERS = dict(json.loads(r'''{{ cookiecutter.items() | list | tojson }}'''))  # fmt: skip
ORIGIN = json.loads(r'''{{ cookiecutter | origin | tojson }}''')  # fmt: skip
TEMPLATE = json.loads(r'''{{ (dict() | origin).template | tojson }}''')  # fmt: skip
IS_EXAMPLE = not Path("tasks", ANSWERS["task"]).exists() and ANSWERS["task"] != "minimal"
SLURM_FILES = ("scripts/slurm.sbatch", "scripts/snapshot.py", "utils/runs/snapshots.py")
FILES_IN_MINIMAL = """
    .gitignore .pre-commit-config.yaml LICENSE requirements.txt
    scripts/launch.py scripts/slurm.sbatch scripts/torchrun.sh
"""
UTILS_IN_MINIMAL = """
    __init__ batch_norm checkpoint clipping data distributed errors files init launcher logs metrics
    optim parallel precision schedulers seeding settings summary wrappers
    runs/__init__ runs/checks runs/exits runs/folder runs/signals runs/snapshots runs/starting
    storage/__init__ storage/checkpoint_files storage/checkpoint_folder storage/optimizer_state
"""
PAGES = {
    "README running guarantees tasks data distributed speed architecture checkpoints": True,
    "images": ANSWERS["task"] == "classification",
    "language_models": ANSWERS["task"] == "language_model",
    "leaks": ANSWERS["task"] in ("classification", "language_model"),
    "slurm": ANSWERS["launcher"] == "slurm",
    f"trackers {ANSWERS['tracker']}": ANSWERS["tracker"] != "none",
}


def remove_what_was_not_chosen() -> None:
    for cache in [*Path().rglob("__pycache__"), *Path().rglob(".*_cache")]:
        shutil.rmtree(cache)  # left by tools that ran in the template's own folder
    if ANSWERS["task"] == "minimal":
        keep_the_minimal_project()
    else:
        keep_one_task()
    shutil.rmtree("minimal")
    if ANSWERS["license"] == "none":
        Path("LICENSE").unlink()
    if ANSWERS["launcher"] != "slurm":
        for name in SLURM_FILES:
            Path(name).unlink()


def keep_the_minimal_project() -> None:
    """The files in minimal/, and those that it shares with the larger projects."""
    shared = [*FILES_IN_MINIMAL.split(), *(f"utils/{name}.py" for name in UTILS_IN_MINIMAL.split())]
    for name in shared:
        Path("minimal", name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).rename(Path("minimal", name))
    for path in Path().iterdir():
        if path.is_file():
            path.unlink()
        elif path.name not in ("minimal", ".git"):
            shutil.rmtree(path)
    shutil.copytree("minimal", ".", dirs_exist_ok=True)


def keep_one_task() -> None:
    for name in ("checks", "starting"):  # they do for task=minimal what the engine does here
        Path(f"utils/runs/{name}.py").unlink()
    for task in Path("tasks").iterdir():
        if task.is_dir() and task.name != ANSWERS["task"]:
            shutil.rmtree(task)
    for tracker in Path("utils/trackers").glob("[a-z]*.py"):
        if tracker.stem != ANSWERS["tracker"]:
            tracker.unlink()
    if ANSWERS["tracker"] == "none":
        shutil.rmtree("utils/trackers")
    if ANSWERS["task"] != "classification":
        Path("configs/fashion_mnist.yaml").unlink()
    if ANSWERS["task"] == "custom" or IS_EXAMPLE:  # these serve the readers of images and of text
        for name in ("caching", "leaks", "listing"):
            Path(f"utils/reading/{name}.py").unlink()


def add_the_example() -> None:
    folder = Path("tasks", ANSWERS["task"])
    shutil.copytree(
        Path(TEMPLATE, "examples", folder.name),
        folder,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    if (patch := folder / "train.patch").exists():  # without git, which may be missing
        code = Path("train.py").read_text("utf-8")
        for hunk in patch.read_text("utf-8").split("\n@@")[1:]:
            lines = hunk.splitlines()[1:]
            old, new = ("\n".join(s[1:] for s in lines if s[:1] != sign) for sign in "+-")
            code = code.replace(old, new)
        Path("train.py").write_text(code, "utf-8", newline="\n")
        patch.unlink()


def complete_pyproject() -> None:
    """Name the project, and drop each line that ends in a `# for CONDITION` that does not hold.

    With Jinja instead, pip and ruff could not read the file in the template's own folder.
    """
    kept = []
    for line in Path("pyproject.toml").read_text("utf-8").splitlines():
        entry, _, conditions = line.partition("  # for ")
        if not conditions or any(map(holds, conditions.split(" or "))):
            kept.append(f"{entry}\n")
    # Under a library's own name, such as timm, the project would take that library's place.
    name = re.sub(r"[-_.]+", "-", f"{ANSWERS['project_slug']}-project").lower()
    description = json.dumps(ANSWERS["description"].strip(), ensure_ascii=False)
    text = "".join(kept).replace('name = "project"', f'name = "{name}"')
    text = text.replace('description = ""', f"description = {description}")
    Path("pyproject.toml").write_text(text, "utf-8", newline="\n")


def holds(condition: str) -> bool:
    """`ANSWER=VALUE,VALUE`, or `ANSWER!=VALUE`."""
    name, _, values = condition.partition("=")
    return (ANSWERS[name.rstrip("!")] in values.split(",")) != name.endswith("!")


def add_the_manual() -> None:
    """The pages that fit the answers. A link to any other becomes its text, or leaves the index."""
    pages = [f"{name}.md" for names, fits in PAGES.items() if fits for name in names.split()]
    other_link = re.compile(rf"\[([^][]+)\]\((?!#|{'|'.join(map(re.escape, pages))})[^)]+\)")
    Path("docs").mkdir()
    for page in pages:
        lines = Path(TEMPLATE, "docs", page).read_text("utf-8").splitlines(keepends=True)
        if page == "README.md":
            lines = [line for line in lines if not other_link.search(line)]
        Path("docs", page).write_text(other_link.sub(r"\1", "".join(lines)), "utf-8", newline="\n")


def set_run_bits() -> None:
    """A template that came as a zip has lost them."""
    for script in Path("scripts").iterdir():
        if script.suffix in (".sh", ".sbatch") or script.name == "sweep.py":
            mode = script.stat().st_mode
            script.chmod(mode | (mode & 0o444) >> 2)


def record_answers() -> None:
    """In cruft's format, so that `cruft update` also works for a project that it did not make."""
    answers = {name: answer for name, answer in ANSWERS.items() if not name.startswith("_")}
    record = {**ORIGIN, "checkout": None, "context": {"cookiecutter": answers}, "directory": None}
    Path(".cruft.json").write_text(json.dumps(record, indent=2) + "\n")


def print_summary() -> None:
    # cookiecutter drops a misspelt key without a word, so show what really counted.
    print(f"Created {Path.cwd()} with these answers:\n")
    for name, answer in ANSWERS.items():
        if not name.startswith("_"):
            print(f"  {name:<16} {answer}".rstrip())
    print("\nNext:\n")
    print(f"  cd {shlex.quote(str(Path.cwd()))}")
    print("  pip install -r requirements.txt")
    print("  python train.py")


if __name__ == "__main__":
    remove_what_was_not_chosen()
    if IS_EXAMPLE:
        add_the_example()
    complete_pyproject()
    if ANSWERS["task"] != "minimal":  # whose README is all of its manual
        add_the_manual()
    set_run_bits()
    if "_commit" not in ANSWERS:  # cruft keeps its own record, and renders twice for an update
        record_answers()
        print_summary()
