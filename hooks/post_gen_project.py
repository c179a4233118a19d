"""Remove what was not chosen, set run bits, and say what was made and what comes next."""

import json
import shlex
import shutil
from pathlib import Path
from urllib.parse import quote

# tojson escapes apostrophes, so no answer can end this string.
ANSWERS = dict(json.loads(r'''{{ cookiecutter.items() | list | tojson }}'''))  # fmt: skip
ORIGIN = json.loads(r'''{{ cookiecutter | origin | tojson }}''')  # fmt: skip
TEMPLATE = json.loads(r'''{{ (dict() | origin).template | tojson }}''')  # fmt: skip
IS_EXAMPLE = not Path("tasks", ANSWERS["task"]).exists() and ANSWERS["task"] != "minimal"
SLURM_FILES = ("scripts/slurm.sbatch", "scripts/snapshot.py", "utils/runs/snapshots.py")
FILES_IN_MINIMAL = """
    .gitattributes .gitignore LICENSE requirements.txt
    scripts/launch.py scripts/slurm.sbatch scripts/torchrun.sh
"""
UTILS_IN_MINIMAL = """
    __init__ batch_norm checkpoint clipping data distributed errors files init launcher logs metrics
    optim parallel precision schedulers seeding settings summary wrappers
    runs/__init__ runs/checks runs/exits runs/folder runs/signals runs/snapshots runs/starting
    storage/__init__ storage/checkpoint_files storage/checkpoint_folder storage/optimizer_state
"""
MANUAL = "architecture guarantees settings files speed sharding clusters methods data"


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


def remove_unneeded_requirements() -> None:
    """A line that ends in `# for ANSWER=VALUE,VALUE`, or `ANSWER!=VALUE`, stays only if that holds.

    With Jinja instead, pip could not read the file in the template's own folder.
    """
    kept = []
    for line in Path("requirements.txt").read_text().splitlines():
        requirement, _, condition = line.partition("  # for ")
        name, _, value = condition.partition("=")
        if not condition or (ANSWERS[name.rstrip("!")] in value.split(",")) != name.endswith("!"):
            kept.append(f"{requirement}\n")
    Path("requirements.txt").write_text("".join(kept))


def link_the_manual() -> None:
    """To where the template came from. For a zip or an ssh address, the names stay plain text."""
    place = ANSWERS["_template"] if "_commit" in ANSWERS else ORIGIN["template"]
    if place.startswith("https://") and not place.endswith(".zip"):
        docs = f"{place.rstrip('/').removesuffix('.git')}/blob/HEAD/docs"
    elif Path(place, "docs").is_dir():
        docs = quote(str(Path(place, "docs").resolve()))
    else:
        return
    with Path("README.md").open("a", encoding="utf-8") as readme:
        readme.write("\n" + "".join(f"[{page}]: {docs}/{page}.md\n" for page in MANUAL.split()))


def set_run_bits() -> None:
    """A template that came as a zip has lost them."""
    for script in Path("scripts").iterdir():
        if script.suffix in (".sh", ".sbatch"):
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
    remove_unneeded_requirements()
    if ANSWERS["task"] != "minimal":  # whose README is all of its manual
        link_the_manual()
    set_run_bits()
    if "_commit" not in ANSWERS:  # cruft keeps its own record, and renders twice for an update
        record_answers()
        print_summary()
