import os
import sys
from functools import partial
from pathlib import Path

# Test processes outnumber the cores, and threads that spin for one would slow all of them down.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # thousands of starts would compile a project anew
for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
    del os.environ[name]

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from support.data_sets import Reader  # noqa: E402
from support.processes import start_training  # noqa: E402
from support.projects import generate, write_dataset  # noqa: E402
from support.slurm import run_cluster  # noqa: E402
from support.tasks import OwnTask  # noqa: E402
from support.texts import CHAT_TEMPLATE, make_text_task, prose, write_hf_model  # noqa: E402

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # ahead of -m
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        is_later_case = item.function in seen and item.get_closest_marker("cross_product")
        if is_later_case or item.get_closest_marker("slurm") or item.get_closest_marker("gpu"):
            item.add_marker("slow")
        seen.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def cookiecutter_config(tmp_path_factory):
    """The developer's own default answers and replay files stay out of it."""
    folder = tmp_path_factory.mktemp("cookiecutter")
    (folder / "config.yaml").write_text(f"replay_dir: {folder}\ncookiecutters_dir: {folder}/clones")
    os.environ["COOKIECUTTER_CONFIG"] = str(folder / "config.yaml")


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """The default answers. Tests share it, and so never edit it."""
    return generate(tmp_path_factory.mktemp("default"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def cluster():
    yield from run_cluster()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def read_data(caplog, tmp_path_factory):
    return Reader(caplog, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def train(project, images):
    """Start a run on the test images, and wait for it."""

    def train(run, *flags, ranks=None, before=()):
        flags = ["--output_dir", run, "--task.data", images, *flags]
        return start_training(project, flags, ranks, before).wait()

    return train


@pytest.fixture(scope="session")
def resume(project):
    """Start a run again with nothing but its folder and the given flags."""

    def resume(run, *flags, ranks=None, before=()):
        return start_training(project, ["--output_dir", run, *flags], ranks, before).wait()

    return resume


@pytest.fixture(scope="session")
def custom_project(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("custom"), task="custom")


@pytest.fixture(scope="session")
def own_task(tmp_path_factory):
    """Makes an `OwnTask`, each in a folder of its own."""
    return partial(OwnTask, generate(tmp_path_factory.mktemp("own"), task="custom"))


@pytest.fixture(scope="session")
def text_project(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("text"), task="language_model")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    file = tmp_path_factory.mktemp("corpus") / "prose.txt"
    file.write_text(prose(3000))
    return file


@pytest.fixture(scope="session")
def hf_model(tmp_path_factory):
    return write_hf_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return write_hf_model(tmp_path_factory.mktemp("chat"), CHAT_TEMPLATE)


@pytest.fixture
def read_text(tmp_path, caplog):
    """Makes a language-model task, in this process, of some data under some settings."""
    caplog.set_level("INFO")
    return partial(make_text_task, tmp_path / ".cache")


@pytest.fixture(scope="session")
def train_text(text_project, corpus):
    """Start or resume a language-model run on the test corpus, and wait for it."""

    def train_text(run, *flags, ranks=None, before=()):
        flags = ["--output_dir", run, "--task.data", corpus, *flags]
        return start_training(text_project, flags, ranks, before).wait()

    return train_text
