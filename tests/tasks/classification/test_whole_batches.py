"""A whole batch is shifted and flipped as torchvision does it image by image."""

import itertools

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from engine.loop.loading import Loaders
from tasks.classification.images import Split
from tasks.classification.settings import Settings
from tasks.classification.task import Classification
from tasks.classification.whole_batches import UnmovedImages
from utils.data import Draw
from utils.distributed import World

CPU = torch.device("cpu")


@pytest.fixture
def serve(images):
    def serve(pixels, training=True, **settings):
        settings = {"image_size": 8, "channels": 3, "mean": [0.5], "std": [0.5]} | settings
        task = Classification(Settings(data=str(images), **settings))
        return task, task.serve(Split(pixels, np.arange(len(pixels))), training)

    return serve


def load(task, dataset, indices, position=0):
    loaders = Loaders(task.collate, World(0, 0, 1, 1, 1, CPU, 0, 1), seed=0)
    return loaders.load(dataset, Draw(position, indices)).data


def noise(*shape):
    return np.random.RandomState(0).randint(0, 256, shape, np.uint8)


@pytest.mark.parametrize(("shape", "channels"), [((8, 8, 3), 3), ((8, 8), 1), ((11, 14, 3), 3)])
def test_every_move_of_torchvision_is_drawn_equally_often(serve, shape, channels):
    pixels = noise(1, *shape)
    task, dataset = serve(pixels, channels=channels)
    assert isinstance(dataset.load_batch([0])[0], UnmovedImages)
    plain = serve(pixels, training=False, channels=channels, whole_batches=False)[1][0][0]
    padded = v2.functional.pad(plain, [1], padding_mode="edge")
    crops = [padded[:, y : y + 8, x : x + 8] for y, x in itertools.product(range(3), repeat=2)]
    possible = torch.stack([*crops, *(crop.flip(-1) for crop in crops)])

    images, _ = load(task, dataset, [0] * 3600)
    matches = (images[:, None] == possible).flatten(2).all(2)
    assert (matches.sum(1) == 1).all()
    assert matches.sum(0).tolist() == pytest.approx([200] * 18, abs=50)


def test_the_draws_follow_the_place_in_the_stream(serve):
    task, dataset = serve(noise(9, 8, 8, 3))
    first, again, later = (load(task, dataset, [*range(9)], place) for place in (0, 0, 9))
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], later[0])
    assert first[1].tolist() == [*range(9)]


@pytest.mark.parametrize("case", ["own step", "randaugment", "resized", "evaluation"])
def test_other_pipelines_give_what_they_give_image_by_image(serve, case):
    settings = {
        "randaugment": {"randaugment": "rand-m5-n1"},
        "resized": {"crop": "resized"},
        "evaluation": {"training": False},
    }.get(case, {})
    batches = []
    for whole_batches in (True, False):
        task, dataset = serve(noise(9, 8, 8, 3), whole_batches=whole_batches, **settings)
        if case == "own step":
            dataset.transform.transforms.append(v2.ColorJitter(0.4))
        batches.append(load(task, dataset, [*range(9)]))
    torch.testing.assert_close(*batches)


def test_a_count_of_the_users_own_gets_tensors(serve, monkeypatch):
    monkeypatch.setattr(Classification, "count", lambda self, batch: len(batch[0]))
    task, dataset = serve(noise(9, 8, 8, 3))
    loaders = Loaders(task.collate, World(0, 0, 1, 1, 1, torch.device("cuda"), 0, 1), seed=0)
    assert loaders.load(dataset, Draw(0, [*range(9)])).count_with(task.count) == 9
