"""A compact GPT: rotary positions, RMSNorm, QK-norm, fused attention and squared ReLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tasks.language_model.head_loss import head_loss


class GPT(nn.Module):
    def __init__(
        self,
        vocabulary: int,
        layers: int = 4,
        width: int = 128,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise ValueError(f"width {width} must be a multiple of twice the {heads} heads")
        self.head_width = width // heads
        self.activation_checkpointing = False
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        nn.init.normal_(self.embedding.weight, std=0.5 / width**0.5)

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, targets: Tensor | None = None
    ) -> Tensor:
        """From (batch, time) ids to the (batch, time, vocabulary) logits of each next token.

        A row may hold several records, if `positions` start at 0 again with each. With `targets`
        it gives the summed loss instead, and needs no memory for the logits.
        """
        x = self.embedding(tokens)
        cos, sin = rotations(tokens.shape[1], self.head_width, tokens.device)
        mask = None
        if positions is not None:
            cos, sin, mask = cos[positions[:, None]], sin[positions[:, None]], own_record(positions)
        for block in self.blocks:
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, cos, sin, mask, use_reentrant=False)
            else:
                x = block(x, cos, sin, mask)
        if targets is not None:
            return head_loss(self.norm(x), self.embedding.weight, targets)
        return F.linear(self.norm(x), self.embedding.weight)  # the output shares the embedding


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.contract = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        # Each block starts as the identity, which makes a high learning rate safe.
        nn.init.zeros_(self.attention.output.weight)
        nn.init.zeros_(self.contract.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin, mask))
        hidden = self.expand(self.mlp_norm(x)).relu()
        # Not hidden.square(), which CUDA's autocast would compute and keep in 32 bits.
        return x + self.dropout(self.contract(hidden * hidden))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.query_norm, self.key_norm = nn.RMSNorm(width // heads), nn.RMSNorm(width // heads)
        self.output = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None = None) -> Tensor:
        # Each is (batch, head, time, head width).
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query = rotate(self.query_norm(query.to(x.dtype)), cos, sin).to(value.dtype)
        key = rotate(self.key_norm(key.to(x.dtype)), cos, sin).to(value.dtype)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.output(mixed.transpose(1, 2).flatten(2))


def own_record(positions: Tensor) -> Tensor:
    """Which tokens each may see: those of its own record, up to itself."""
    record = (positions == 0).cumsum(dim=1)
    return (record[:, None, :, None] == record[:, None, None, :]).tril()


def rotations(length: int, head_width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each pair of channels turns at its own speed as the position grows."""
    speeds = 10_000 ** -(torch.arange(0, head_width, 2, device=device) / head_width)
    angles = torch.arange(length, device=device)[:, None] * speeds
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """After this, the product of a query and a key depends on their distance alone."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
