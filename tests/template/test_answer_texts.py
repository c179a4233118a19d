"""Whatever is typed as an answer stays text."""

import html
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from local_extensions import check_answers, markdown, quoted, warning_seconds
from support.projects import generate

MARKS = [
    *"'\"`#:\\*_-+=[]<>|&!~ 1.)",
    "$(touch x)",
    "{{ 7 * 7 }}",
    "{% raw",
    "{#",
    "'''",
    "🐦",
    "鳥",
]
letters = st.characters(categories=["L", "M", "N", "P", "S"])
texts = st.lists(st.sampled_from(MARKS) | letters, min_size=1).map("".join).filter(str.strip)


def as_html(text):
    return html.escape(text.strip(), quote=False).replace('"', "&quot;")


@given(texts)
@settings(max_examples=500)
def test_the_filters_keep_text(text):
    check_answers({"project_name": text, "author": text})
    assert yaml.safe_load(f"key: {quoted(text)}  # note") == {"key": text}
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(markdown(text))
    assert rendered == f"<p>{as_html(text)}</p>\n"


@given(texts)
@example("".join(MARKS))
@settings(max_examples=8)
def test_text_reaches_the_files_as_it_was_given(project, text):
    with tempfile.TemporaryDirectory() as folder:
        model = text.replace(" ", "")
        made = generate(folder, project_name=text, author=text, description=text, model=model)
        page = MarkdownIt().render((made / "README.md").read_text())
        assert page.startswith(f"<h1>{as_html(text)}</h1>\n<p>{as_html(text)}</p>")
        assert text.strip() in (made / "LICENSE").read_text()
        assert yaml.safe_load((made / "configs/default.yaml").read_text())["task"]["model"] == model
        declared = tomllib.loads((made / "pyproject.toml").read_text())["project"]
        assert declared["description"] == text.strip()
        for name in ("scripts/torchrun.sh", "scripts/slurm.sbatch"):
            assert (made / name).read_text() == (project / name).read_text()
        assert [path.name for path in Path(folder).iterdir()] == ["project"]


@pytest.mark.parametrize("line", ["# none yet", 'echo "${#HOME} {{x}}" >"$HOME/said"; false'])
def test_env_setup_is_shell(tmp_path, line):
    script = generate(tmp_path, env_setup=line) / "scripts/slurm.sbatch"
    result = subprocess.run([script], env={"HOME": tmp_path}, capture_output=True, text=True)
    assert result.stderr == "error: submit this script with sbatch.\n"
    if "said" in line:
        assert (tmp_path / "said").read_text() == f"{len(str(tmp_path))} {{{{x}}}}\n"


@given(st.integers(0, 2), st.integers(0, 23), st.integers(1, 59), st.integers(0, 59))
def test_every_slurm_time_format(days, hours, minutes, seconds):
    for text, total in [
        (f"{minutes}", minutes * 60),
        (f"{minutes}:{seconds:02}", minutes * 60 + seconds),
        (f"{hours:02}:{minutes:02}:{seconds:02}", hours * 3600 + minutes * 60 + seconds),
        (f"{days + 1}-{hours}", (days + 1) * 86400 + hours * 3600),
        (f"{days}-{hours}:{minutes}", days * 86400 + hours * 3600 + minutes * 60),
        (f"{days}-0:{minutes}:{seconds}", days * 86400 + minutes * 60 + seconds),
        ("UNLIMITED", 10**9),
    ]:
        check_answers({"slurm_time": text})
        assert warning_seconds(text) == min(300, total // 4)
