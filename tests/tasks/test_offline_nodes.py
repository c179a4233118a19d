"""Pretrained models on a node whose proxy refuses the hub, and after the hub's cache is purged."""

import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest
import timm
from safetensors.torch import save_file

from support.projects import assert_same_run

COMMIT = "0" * 40


@pytest.fixture
def behind_a_proxy(tmp_path):
    """Runs train.py in a fresh process, as the hub's client reads its variables on import."""

    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(403)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusal)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and not name.lower().endswith("_proxy")
    }
    variables["HF_HOME"] = str(tmp_path / "hf")
    variables["HF_ENDPOINT"] = f"https://127.0.0.1:{server.server_port}"
    variables["HTTPS_PROXY"] = f"http://127.0.0.1:{server.server_port}"

    def train(project, *flags):
        command = [sys.executable, "train.py", *map(str, flags)]
        result = subprocess.run(command, cwd=project, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    yield train
    server.shutdown()


def cached(tmp_path, name):
    """The folder for a model's files, as `hf download` would leave it."""
    home = tmp_path / "hf/hub" / f"models--{name.replace('/', '--')}"
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(COMMIT)
    (home / "snapshots" / COMMIT).mkdir(parents=True)
    return home / "snapshots" / COMMIT


def assert_resumes_without_the_cache(train, project, tmp_path, flags):
    flags = [*flags, "--steps", 4, "--keep_every", 2, "--batch_size", 4, "--device", "cpu"]
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    train(project, "--output_dir", unbroken, *flags, "--eval_every", 2)
    shutil.rmtree(tmp_path / "hf")
    shutil.copytree(unbroken, run, symlinks=True)
    shutil.rmtree(run / "checkpoints/step_00000004")
    train(project, "--output_dir", run)
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_timm(behind_a_proxy, project, images, tmp_path):
    name = "test_resnet.r160_in1k"
    weights = timm.create_model(name).state_dict()
    save_file(weights, cached(tmp_path, f"timm/{name}") / "model.safetensors")
    flags = ["--task.data", images, "--task.model", name, "--task.pretrained", "true"]
    assert_resumes_without_the_cache(behind_a_proxy, project, tmp_path, flags)


@pytest.mark.slow
def test_transformers(behind_a_proxy, text_project, corpus, hf_model, tmp_path):
    shutil.copytree(hf_model, cached(tmp_path, "lab/tiny"), dirs_exist_ok=True)
    flags = ["--task.data", corpus, "--task.model", "lab/tiny", "--task.context_length", 16]
    flags += ["--task.data_dir", tmp_path / "data"]
    assert_resumes_without_the_cache(behind_a_proxy, text_project, tmp_path, flags)


def test_no_kernels_are_fetched_when_training_begins(read_text, corpus, hf_model, monkeypatch):
    from transformers import PreTrainedModel

    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, on, *rest: asked.append(on))
    read_text(corpus, model=str(hf_model)).build_model().train()
    assert asked == [False]
