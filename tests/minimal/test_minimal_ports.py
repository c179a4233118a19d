"""The scripts in examples/minimal, each on two processes against its plain loop."""

import subprocess

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import datasets, transforms

from support.minimal import Minimal
from support.projects import TEMPLATE, rows, trainer, weights
from support.texts import prose, write_lines
from utils.init import init_modules
from utils.seeding import derive_seed, seed_cpu, set_random_seed

STEPS, BATCH, MICRO, LR = 3, 12, 4, 0.05
FLAGS = [
    *("--steps", STEPS, "--batch_size", BATCH, "--micro_batch_size", MICRO, "--device", "cpu"),
    *("--optimizer.name", "sgd", "--optimizer.lr", LR, "--optimizer.weight_decay", 0),
    *("--scheduler.name", "constant", "--scheduler.warmup_steps", 0),
]


def train_port(name, folder, *flags):
    minimal, run = Minimal(folder), folder / "run"
    patch = TEMPLATE / f"examples/minimal/{name}.patch"
    subprocess.run(["git", "apply", patch], cwd=minimal.project, check=True)
    minimal.resume(run, *FLAGS, *flags, "--stop_at", 1, ranks=2).expect()
    minimal.resume(run, ranks=2).expect()
    return run


def plain_loop(model, dataset, compute_loss, afterwards=lambda step: None):
    """It shares nothing with the project but the seeds."""
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    generator = torch.Generator().manual_seed(derive_seed(0, "epoch", 0))
    order = torch.randperm(len(dataset), generator=generator).tolist()
    model.train()
    for step in range(STEPS):
        for start in range(step * BATCH, (step + 1) * BATCH, MICRO):
            seed_cpu(0, "load", start)
            samples = [dataset[index] for index in order[start : start + MICRO]]
            seed_cpu(0, "run", start)
            (compute_loss(samples) * MICRO / BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        afterwards(step)
        optimizer.zero_grad()


def assert_close(ours, module):
    torch.testing.assert_close(ours, dict(module.state_dict()), rtol=1e-4, atol=1e-5)


def test_a_cnn_on_a_folder_of_photos(images, tmp_path):
    run = train_port("photos", tmp_path, "--task.data", images, "--task.model", "test_resnet")
    steps = [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor()]
    steps += [transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    set_random_seed(0)
    model = timm.create_model("test_resnet", num_classes=3)

    def compute_loss(samples):
        pictures, labels = torch.utils.data.default_collate(samples)
        return F.cross_entropy(model(pictures), labels)

    plain_loop(
        model, datasets.ImageFolder(images / "train", transforms.Compose(steps)), compute_loss
    )
    assert_close(weights(run), model)


@pytest.mark.slow
def test_a_hugging_face_encoder(hf_model, tmp_path):
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(hf_model, pad_token="a")
    tokenizer.save_pretrained(tmp_path / "bert")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=len(tokenizer), **sizes))
    model.save_pretrained(tmp_path / "bert")
    records = [{"text": prose(1 + n % 7, seed=n), "label": n % 2} for n in range(40)]
    write_lines(tmp_path / "train.jsonl", records)
    write_lines(tmp_path / "val.jsonl", records[:7])
    run = train_port(
        "encoder", tmp_path, "--task.data", tmp_path, "--task.model", tmp_path / "bert"
    )

    def compute_loss(samples):
        inputs = tokenizer([each["text"] for each in samples], padding=True, return_tensors="pt")
        return model(**inputs, labels=torch.tensor([each["label"] for each in samples])).loss

    plain_loop(model, records, compute_loss)
    assert_close(weights(run), model)
    model.eval()
    assert rows(run)[-1]["val/loss"] == pytest.approx(compute_loss(records[:7]).item(), rel=1e-4)


@pytest.mark.slow
def test_a_gan(tmp_path):
    def mlp(inputs, outputs):
        layers = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(64, outputs))

    run, generator = train_port("gan", tmp_path), mlp(8, 2)
    set_random_seed(0)
    angles = 2 * torch.pi * torch.rand(4096)
    set_random_seed(0)
    critic = mlp(2, 1)
    init_modules(generator)
    optimizer = torch.optim.SGD(generator.parameters(), LR, momentum=0.9)

    def critics_loss(samples):
        fake = generator(torch.randn(MICRO, 8)).detach()
        return F.softplus(-critic(torch.stack(samples))).mean() + F.softplus(critic(fake)).mean()

    def train_generator(step):
        for offset in range(0, BATCH, MICRO):
            seed_cpu(0, "generate", step, offset)
            loss = F.softplus(-critic(generator(torch.randn(MICRO, 8)))).mean()
            (loss * MICRO / BATCH).backward()
        optimizer.step()
        optimizer.zero_grad()

    plain_loop(critic, torch.stack([angles.cos(), angles.sin()], 1), critics_loss, train_generator)
    assert_close(weights(run), critic)
    assert_close(trainer(run)["generator"], generator)
