from dataclasses import dataclass

from tasks.settings import TaskSettings
from utils.settings import Count


@dataclass
class Settings(TaskSettings):
    """Flow matching on pictures"""

    data: str | None = None
    """A folder of pictures, at any depth. A tenth is held out. null: drawn discs."""
    size: Count = 16
    """The side that pictures are cropped and scaled to."""
    width: Count = 32
    sampling_steps: Count = 20
