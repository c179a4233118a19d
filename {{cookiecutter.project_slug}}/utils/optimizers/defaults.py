"""The defaults of the optimizers that are ours; each of timm's has its own. Imports no torch."""

from typing import Any

_SHARED = {"betas": (0.9, 0.999), "eps": 1e-8}
DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {**_SHARED, "momentum": 0.9, "weight_decay": 0.05},
    "sgd": {**_SHARED, "momentum": 0.9, "weight_decay": 5e-4},
    "muon": {**_SHARED, "momentum": 0.85, "weight_decay": 0.05},
}
