from dataclasses import dataclass

from tasks.settings import TaskSettings


@dataclass
class Settings(TaskSettings):
    """Text classification"""

    model: str = "distilbert/distilbert-base-uncased"
    """A Hugging Face encoder: its name or its folder."""
    data: str | None = None
    """JSON Lines with a `text` and a `label`. A tenth is held out. null: made-up reviews."""
    max_length: int = 256
    """Longer texts are cut to this many tokens."""
