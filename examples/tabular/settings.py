from dataclasses import dataclass

from tasks.settings import TaskSettings


@dataclass
class Settings(TaskSettings):
    """Regression on a table"""

    table: str | None = None
    """A CSV or TSV file of numbers, with a header. null: made-up numbers."""
    target: str = "target"
    """The column to predict. All others are inputs."""
    width: int = 64
