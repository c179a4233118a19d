from dataclasses import dataclass

from tasks.settings import TaskSettings


@dataclass
class Settings(TaskSettings):
    """Direct preference optimisation"""

    model: str = "distilbert/distilgpt2"
    """A Hugging Face causal model: its name or its folder. --init_from replaces its weights."""
    data: str | None = None
    """JSON Lines with the texts `prompt`, `chosen` and `rejected`. null: made-up sums."""
    chat: bool = False
    """Put each prompt into the model's chat template, as a user's turn."""
    max_length: int = 512
    """Of a prompt and an answer, in tokens. Longer answers are cut."""
    beta: float = 0.1
    """The higher, the closer the model stays to the reference."""
