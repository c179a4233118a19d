"""The real clients: wandb offline, and MLflow on a local store."""

import json
import os
from functools import partial
from signal import SIGKILL, SIGUSR1

import pytest

from support.faults import in_update, send
from support.processes import live_processes, wait_for
from support.projects import generate, rows, script

FLAGS = ["--steps", 12, "--log_every", 2, "--save_every", 4, "--device", "cpu"]
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


def _environment(variables):
    import engine.options.tracking

    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        del os.environ[name]
    os.environ.update(OFFLINE | variables)
    engine.options.tracking.SECONDS_TO_FINISH = int(variables.get("PATIENCE", 200))


def train(project, run, *flags, before=(), **variables):
    home = {
        f"WANDB_{name}_DIR": str(project / "wandb home") for name in ("CONFIG", "CACHE", "DATA")
    }
    before = [partial(_environment, home | variables), *before]
    return script(project, "train.py", "--output_dir", run, *flags, before=before)


def open_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("project").experiment_id])
    assert (found.info.status, found.data.params["steps"]) == ("FINISHED", "12")
    return client, found


def mlflow_history(folder, metric):
    client, found = open_mlflow(folder)
    return sorted((m.step, m.value) for m in client.get_metric_history(found.info.run_id, metric))


def read_mlflow(project, run):
    assert open_mlflow(project)[1].data.tags["keep_checkpoints"] == "2"
    return mlflow_history(project, "train/loss")


def read_wandb(project, run):
    from wandb.proto.wandb_internal_pb2 import Record

    points, files = [], list(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1 and len(files) > 1  # one id, for `wandb sync`
    for file in files:
        content, place = file.read_bytes(), 7  # LevelDB's log format, within its first block
        while place < len(content):
            length = int.from_bytes(content[place + 4 : place + 6], "little")
            history = Record.FromString(content[place + 7 : place + 7 + length]).history
            values = {
                item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item
            }
            points += [(history.step.num, values["train/loss"])] if values else []
            place += 7 + length
    return sorted(points)


@pytest.mark.cross_product
@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_requeued_job_goes_on_with_its_tracked_run(tmp_path, run, monkeypatch, name):
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    project = generate(tmp_path, task="custom", tracker=name)
    train(project, run, *FLAGS, before=[in_update(3, send(SIGUSR1))]).expect(75)
    train(project, run, before=[in_update(4, _kill_training)]).expect(-SIGKILL)
    wait_for(lambda: not live_processes(f"{name}\0project\0{run}"), "the tracker to end")
    assert "failed" not in train(project, run, "--keep_checkpoints", 2).expect().output
    tracked = {"wandb": read_wandb, "mlflow": read_mlflow}[name](project, run)
    assert tracked == [(row["step"], row["train/loss"]) for row in rows(run)]


def _kill_training():
    os.kill(os.getpid(), SIGKILL)


@pytest.mark.slow
def test_a_finished_run_sends_what_its_tracker_has_missed(tmp_path, run, monkeypatch):
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    project = generate(tmp_path, task="custom", tracker="mlflow")
    output = train(project, run, *FLAGS, MLFLOW_TRACKING_URI="nothing://here").expect().output
    assert output.count("mlflow has failed") == 1 and rows(run)[-1]["step"] == 12
    metrics = run / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace("val/loss", "val/r@5%"))
    losses = [(row["step"], row["train/loss"]) for row in rows(run)]

    train(project, run, SLURM_JOB_ID="7").expect_clean()
    assert not (project / "mlflow.db").exists()
    assert mlflow_history(run, "train/loss") == losses
    assert mlflow_history(run, "val/r_at_5_25_") == [(12, rows(run)[-1]["val/r@5%"])]

    train(project, run, MLFLOW_TRACKING_URI="sqlite:///mlflow.db").expect_clean()
    assert mlflow_history(project, "train/loss") == losses


def test_a_tracker_that_hangs_never_stops_training(tmp_path, run):
    project = generate(tmp_path, task="custom", tracker="mlflow")
    (project / "utils/trackers/mlflow.py").write_text("import signal; signal.pause()")
    for _ in ("training", "the finished run"):
        output = train(project, run, *FLAGS, PATIENCE="1").expect().output
        assert output.count("mlflow has failed") == 1 and rows(run)[-1]["step"] == 12
    assert not live_processes(f"mlflow\0project\0{run}")


@pytest.mark.parametrize("chosen", ["none", "wandb", "mlflow"])
def test_unchosen_trackers_leave_nothing(tmp_path, chosen):
    project = generate(tmp_path, tracker=chosen)
    files = [path for path in project.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    text = "".join(f"{path.name}{path.read_text()}" for path in files).lower()
    assert {name for name in ("wandb", "mlflow") if name in text} == {chosen} - {"none"}
