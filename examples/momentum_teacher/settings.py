from dataclasses import dataclass

from tasks.settings import TaskSettings


@dataclass
class Settings(TaskSettings):
    """Learning without labels, from a momentum teacher"""

    momentum: float = 0.95
    """The share of its weights that the teacher keeps at each step."""
    queue_length: int = 256
    """How many of the teacher's earlier outputs serve as negatives."""
    temperature: float = 0.2
    neighbours: int = 5
    """The k of the k-NN probe."""
