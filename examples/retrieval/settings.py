from dataclasses import dataclass

from tasks.settings import TaskSettings


@dataclass
class Settings(TaskSettings):
    """Contrastive retrieval"""

    pairs: str | None = None
    """JSON Lines with a `query` and a `document` on each line. null: misspelt words, and the
    words that were meant."""
    length: int = 32
    """The bytes of a text that the model reads."""
    width: int = 64
