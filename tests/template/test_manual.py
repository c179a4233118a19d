"""The manual, in the template and in the projects that it travels with."""

import re
import subprocess
import sys
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from support.projects import SOURCES, TEMPLATE, generate
from tasks.base import JointTask

READMES = [TEMPLATE / "examples/README.md", *SOURCES.glob("[mu]*/README.md"), SOURCES / "README.md"]
PAGES = [TEMPLATE / "README.md", TEMPLATE / "CHANGELOG.md", *TEMPLATE.glob("docs/*.md")]
OPTIONAL_PAGES = {"images", "language_models", "leaks", "slurm", "trackers", "wandb", "mlflow"}


def assert_links_work(page):
    for link in re.findall(
        r'(?:href|src)="(.*?)"', MarkdownIt("js-default").render(page.read_text())
    ):
        name, _, anchor = unquote(link).partition("#")
        target = page.parent / name if name else page
        assert not name.startswith("/") and target.exists(), f"{page} links to {link}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{page} links to {link}"


def test_it_is_short_and_its_links_work():
    assert sum(len(page.read_text().split()) for page in [*PAGES, *READMES]) <= 16_000
    for page in [*PAGES, READMES[0]]:
        assert_links_work(page)


def test_one_page_has_every_public_method_of_a_task():
    page = (TEMPLATE / "docs/tasks.md").read_text()
    methods = {name for name in dir(JointTask) if callable(getattr(JointTask, name))}
    assert {"summarize", "joint_loss"} <= methods
    missing = [
        name for name in methods if name[0] != "_" and not re.search(f"(`|def ){name}", page)
    ]
    assert not missing


def test_each_flag_that_it_names_exists(project, text_project):
    helps = [(each, "train.py") for each in (project, text_project)]
    helps += [(project, f"{name}.py") for name in ("evaluate", "predict", "export", "compare")]
    known = "".join(
        subprocess.check_output([sys.executable, script, "--help"], cwd=folder, text=True)
        for folder, script in [*helps, (project, "scripts/sweep.py")]
    )
    of_other_programs = {"--task.width", "--mem", "--signal", "--nodes", "--array", "--time"}
    of_other_programs |= {"--gres", "--export", "--dependency", "--extra", "--wait"}
    for page in project.glob("docs/*.md"), text_project.glob("docs/*.md"):
        text = "".join(each.read_text() for each in page)
        named = set(re.findall(r"(?<![\w#-])--[a-z_.]*[a-z](?![\w.*-])", text)) - of_other_programs
        assert {flag for flag in named if not re.search(rf"{flag}\b", known)} == set()


@pytest.mark.parametrize(
    ("answers", "pages"),
    [
        ({}, {"images", "leaks", "slurm"}),
        ({"task": "language_model"}, {"language_models", "leaks", "slurm"}),
        ({"task": "custom", "launcher": "torchrun", "tracker": "mlflow"}, {"trackers", "mlflow"}),
        ({"task": "minimal"}, None),
    ],
)
def test_a_project_stands_alone_with_the_pages_that_fit(tmp_path, answers, pages):
    project = generate(tmp_path, **answers)
    assert (project / "README.md").read_text().count("\n") <= 80
    assert (project / "docs").exists() == (pages is not None)
    assert {page.stem for page in project.glob("docs/*")} & OPTIONAL_PAGES == (pages or set())
    for page in project.rglob("*.md"):
        assert_links_work(page)
    for page in project.glob("docs/[a-z]*.md"):
        assert f"({page.name})" in (project / "docs/README.md").read_text()
    for file in project.rglob("*"):
        if file.is_file() and file.suffix != ".pyc" and file.name != ".cruft.json":
            assert not re.search(f"{re.escape(str(TEMPLATE))}|/tmp/", file.read_text()), file
