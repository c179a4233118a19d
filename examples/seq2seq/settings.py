from dataclasses import dataclass

from tasks.settings import TaskSettings
from utils.settings import Count


@dataclass
class Settings(TaskSettings):
    """Text to text"""

    model: str = "google-t5/t5-small"
    """A Hugging Face encoder-decoder: its name or its folder."""
    data: str | None = None
    """JSON Lines with a `source` and a `target`. A tenth is held out. null: made-up dates."""
    max_length: Count = 128
    """Longer sources and targets are cut to this many tokens."""
    max_tokens: Count = 512
    """Of a micro-batch, as its samples times its longest source or target."""
    micro_batches: Count = 2
    """In a step, over all processes. These two settings take the place of --batch_size."""
