"""The tasks in examples/, copied into a project with the default answers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.metrics import jaccard_score, label_ranking_average_precision_score
from sklearn.neighbors import KNeighborsClassifier

from support.processes import on_ranks, start_training
from support.projects import (
    TEMPLATE,
    assert_same_run,
    check_types,
    generate,
    logged,
    parameter_distance,
    rows,
    script,
    trainer,
)
from support.texts import write_lines

# Each one's metric, the flags to learn, and what it must pass by then.
EXAMPLES = {
    "retrieval": ("val/mrr", ["--steps", 150, "--batch_size", 128], 0.8),
    "segmentation": ("val/miou", ["--steps", 80], 0.7),
    "momentum_teacher": ("val/knn", ["--steps", 100], 0.8),
    "tabular": ("val/spearman", ["--steps", 100], 0.85),
}
SHORT = [
    *("--steps", 10, "--batch_size", 20, "--micro_batch_size", 4, "--eval_batch_size", 30),
    *("--eval_every", 5, "--log_every", 2, "--optimizer.name", "sgd", "--optimizer.lr", 0.01),
]


def copy_examples(folder):
    project = generate(folder)
    shutil.copytree(TEMPLATE / "examples", project / "tasks", dirs_exist_ok=True)
    return project


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return copy_examples(tmp_path_factory.mktemp("examples"))


def train(project, name, run, *flags, ranks=None):
    flags = ["--task.name", name, "--output_dir", run, "--device", "cpu", *flags]
    return start_training(project, flags, ranks).wait()


def mrr(task, model):
    queries, documents, _ = task.build_dataset("val").tensors
    queries, documents = model(queries, documents)
    return label_ranking_average_precision_score(np.eye(len(queries)), queries @ documents.T)


def miou(task, model):
    dataset = task.build_dataset("val")
    images, masks = task.collate([dataset[index] for index in range(len(dataset))])
    guesses = model(images).argmax(1)
    return jaccard_score(masks[masks != 255], guesses[masks != 255], average="macro")


def knn(task, model):
    dataset = task.build_dataset("val")
    images, labels = task.collate([dataset[index] for index in range(len(dataset))])
    probe = KNeighborsClassifier(5, metric="cosine").fit(task.teacher(images).double(), labels)
    return probe.score(None, labels)  # each sample by the others


def spearman(task, model):
    inputs, targets = task.build_dataset("val").tensors
    return spearmanr(model(inputs), targets).statistic


REFERENCES = {"retrieval": mrr, "segmentation": miou, "momentum_teacher": knn, "tabular": spearman}


@torch.no_grad()
def reference_metric(world, project, name, checkpoint):
    sys.path.insert(0, str(project))
    import trained

    loaded = trained.load(checkpoint, ["--device", "cpu"])
    return float(REFERENCES[name](loaded.task, loaded.model))


@pytest.mark.cross_product
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_passes_the_check_and_learns(examples, name, run):
    metric, flags, target = EXAMPLES[name]
    train(examples, name, run, "--check").expect_clean()
    flags = [*flags, "--optimizer.lr", 0.005, "--eval_at_start"]
    train(examples, name, run, *flags).expect_clean()
    assert rows(run)[0][metric] < target - 0.1 and rows(run)[-1][metric] > target


@pytest.mark.cross_product
@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_one_run_on_three_processes_and_across_a_stop(examples, name, run, tmp_path):
    alone, unbroken, sharded = (tmp_path / each for each in ("alone", "unbroken", "sharded"))
    train(examples, name, alone, *SHORT).expect_clean()
    train(examples, name, unbroken, *SHORT, ranks=3).expect_clean()
    train(examples, name, sharded, *SHORT, "--parallel", "fsdp", ranks=3).expect_clean()
    train(examples, name, run, *SHORT, "--stop_at", 3, ranks=3).expect()
    train(examples, name, run, ranks=3).expect_clean()
    assert_same_run(run, unbroken)
    for other in (alone, sharded):
        assert parameter_distance(run, other) < 1e-5
        assert logged(run) == [pytest.approx(row, rel=1e-3) for row in logged(other)]

    metric, latest = EXAMPLES[name][0], run / "checkpoints/latest"
    (expected,) = on_ranks(None, reference_metric, examples, name, latest)
    assert rows(run)[-1][metric] == pytest.approx(expected, abs=1e-5)
    output = script(examples, "evaluate.py", latest, ranks=2).expect().output
    assert json.loads(output.splitlines()[-1])[metric[4:]] == pytest.approx(expected, abs=1e-5)


def test_users_own_files_are_read_or_refused(examples, run, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("\ufeffprice; size\r\n;\r\n" + "".join(f"{n**3};{n}\r\n" for n in range(50)))
    flags = ["--task.table", table, "--task.target", "price", "--steps", 60]
    train(examples, "tabular", run / "table", *flags).expect_clean()
    assert rows(run / "table")[-1]["val/spearman"] == pytest.approx(1)
    table.write_text("price,size\n1,2\n3,\n")
    train(examples, "tabular", run / "gap", *flags).expect_mistake("line 3: size is ''")

    pairs = [{"query": f"{n}{mark}", "document": f"№ {n}"} for n in range(60) for mark in "?!"]
    flags = ["--task.pairs", write_lines(tmp_path / "pairs.jsonl", pairs), "--steps", 2]
    train(examples, "retrieval", run / "pairs", *flags).expect_clean()
    write_lines(tmp_path / "pairs.jsonl", [*pairs, {"query": "alone"}])
    train(examples, "retrieval", run / "half", *flags).expect_mistake("line 121")


def test_the_gans_second_optimizer_keeps_the_guarantees(run, tmp_path):
    project = copy_examples(tmp_path)
    train(project, "gan", tmp_path / "unpatched").expect_mistake("git apply tasks/gan/train.patch")
    subprocess.run(["git", "apply", "tasks/gan/train.patch"], cwd=project, check=True)
    answered = generate(tmp_path / "answered", task="gan")
    assert (answered / "train.py").read_text() == (project / "train.py").read_text()
    train(project, "gan", run, "--check").expect_clean()
    calm = ["--optimizer.betas", "0.5,0.99"]
    train(project, "gan", tmp_path / "long", "--eval_at_start", *calm).expect_clean()
    distances = [row.get("val/energy_distance") for row in rows(tmp_path / "long")]
    assert distances[-1] < 0.1 * distances[0]

    train(project, "gan", tmp_path / "alone", *SHORT).expect()
    train(project, "gan", tmp_path / "unbroken", *SHORT, ranks=3).expect_clean()
    train(project, "gan", run, *SHORT, "--stop_at", 7, ranks=3).expect()
    train(project, "gan", run, ranks=3).expect()
    train(
        project, "gan", tmp_path / "sharded", *SHORT, "--parallel", "fsdp", ranks=2
    ).expect_clean()
    assert_same_run(run, tmp_path / "unbroken")
    assert trainer(run)["critic_optimizer"]["state"][0]["step"] == 10
    for other, tolerance in [("unbroken", 0), ("alone", 1e-5), ("sharded", 1e-5)]:
        assert parameter_distance(run, tmp_path / other) <= tolerance
        ours, theirs = trainer(run)["critic"], trainer(tmp_path / other)["critic"]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.slow
def test_their_types_are_sound(examples):
    folders = [f"tasks/{path.parent.name}" for path in TEMPLATE.glob("examples/*/task.py")]
    check_types(examples, *folders)
