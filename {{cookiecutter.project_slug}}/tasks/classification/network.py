"""A compact network for small images, and the example of adding a model of your own.

`@register_model` makes a function's name a timm model, and so a value for `--task.model`. Give the
name an entry in `default_cfgs`, and build the class with `build_model_with_cfg`, which passes on
`num_classes`, `in_chans` and `--task.model_args`. A model in another file needs an import in
models.py.
"""

from collections.abc import Sequence
from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

default_cfgs = generate_default_cfgs({"compact_cnn": {"input_size": (3, 64, 64), "crop_pct": 1.0}})


class CompactCNN(nn.Module):
    """Five convolutions, at three resolutions."""

    def __init__(
        self,
        num_classes: int = 10,
        in_chans: int = 3,
        widths: Sequence[int] = (24, 48, 96),
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        narrow, middle, wide = widths
        self.stem = _block(in_chans, narrow, pool=True)
        self.stage1 = nn.Sequential(_block(narrow, middle), _block(middle, middle, pool=True))
        self.stage2 = nn.Sequential(_block(middle, wide), _block(wide, wide))
        self.dropout = nn.Dropout(drop_rate)
        self.head = nn.Linear(wide, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stage2(self.stage1(self.stem(images)))
        return self.head(self.dropout(features.mean((2, 3))))


def _block(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),  # first, so that the rest has less to do
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


@register_model
def compact_cnn(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build_model_with_cfg(CompactCNN, "compact_cnn", pretrained, **kwargs)
