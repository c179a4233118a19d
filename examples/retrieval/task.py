"""Find a query's document. The negatives are all other documents of the step, on all processes."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from tasks.base import JointTask, Rows, pick_split
from tasks.retrieval.data import PADDING, Pair, identify, misspell_words, read_pairs, to_bytes
from utils.errors import UsageError

QUERIES_AT_ONCE = 1024


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(PADDING + 1, width, padding_idx=PADDING)
        self.convolution = nn.Conv1d(width, 4 * width, kernel_size=3, padding=1)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4 * width, width))
        self.log_scale = nn.Parameter(torch.tensor([math.log(10)]))

    def embed(self, text: Tensor) -> Tensor:
        features = F.gelu(self.convolution(self.embedding(text).transpose(1, 2)))
        is_text = (text != PADDING).unsqueeze(1)
        pooled = (features * is_text).sum(2) / is_text.sum(2)
        return F.normalize(self.head(pooled), dim=1)

    def forward(self, queries: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
        """The queries carry the learnt temperature, as the loss sees only rows."""
        return self.embed(queries) * self.log_scale.exp(), self.embed(documents)


class Retrieval(JointTask):
    @cached_property
    def splits(self) -> dict[str, list[Pair]]:
        """A tenth of the documents are for validation, with all their queries."""
        path = self.settings.pairs
        splits: dict[str, list[Pair]] = {"train": [], "val": []}
        for query, document in read_pairs(Path(path)) if path else misspell_words():
            splits["train" if identify(document) % 10 else "val"].append((query, document))
        if not all(splits.values()):
            raise UsageError(f"{path} has too few documents to keep a tenth for validation.")
        return splits

    def build_dataset(self, split: str) -> TensorDataset:
        queries, documents = zip(*pick_split(self.splits, split), strict=True)
        return TensorDataset(
            torch.stack([to_bytes(text, self.settings.length) for text in queries]),
            torch.stack([to_bytes(text, self.settings.length) for text in documents]),
            torch.tensor([identify(text) for text in documents]),
        )

    def build_model(self) -> nn.Module:
        return Encoder(self.settings.width)

    def encode(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        queries, documents, document_ids = batch
        queries, documents = model(queries, documents)
        return {"queries": queries, "documents": documents, "ids": document_ids}

    def joint_loss(
        self, encoded: Mapping[str, Tensor], step: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scores = encoded["queries"] @ encoded["documents"].T
        is_right = encoded["ids"][:, None] == encoded["ids"]  # a document may come twice
        log_chance = scores.log_softmax(1).masked_fill(~is_right, -torch.inf).logsumexp(1)
        return -log_chance.sum(), {}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Rows]:
        """Not ranks: within a batch, those would know only that batch's documents."""
        return {key: Rows(rows) for key, rows in self.encode(model, batch).items()}

    def summarize(self, totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
        unique_ids, targets = totals["ids"].unique(return_inverse=True)
        place_of = {target: place for place, target in enumerate(targets.tolist())}
        documents = totals["documents"][[place_of[target] for target in range(len(unique_ids))]]
        ranks = []
        for places in torch.arange(len(targets)).split(QUERIES_AT_ONCE):
            scores = totals["queries"][places] @ documents.T
            right_scores = scores.gather(1, targets[places, None])
            ranks.append((~(scores < right_scores)).sum(1))  # a tie counts against the model
        rank = torch.cat(ranks).double()
        return {"mrr": (1 / rank).mean(), "recall_at_1": (rank == 1).double().mean()}

    def directions(self) -> dict[str, str]:
        return {"mrr": "max", "recall_at_1": "max"}
