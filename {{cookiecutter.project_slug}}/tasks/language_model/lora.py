"""LoRA through peft: small adapters train, and the published weights stay frozen."""

import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tasks.language_model.settings import Settings
from utils.errors import UsageError, unknown
from utils.frozen_base import DIGEST_KEY
from utils.reading.missing import import_optional


def import_peft() -> Any:
    warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets that for GPT-2 by itself
    return import_optional("peft", "for --task.lora_rank")


def add_adapters(model: nn.Module, settings: Settings) -> None:
    """In place, so that the model keeps its class, its `generate` and its blocks for FSDP2."""
    names = [name for name, _ in model.named_modules()]
    for target in settings.lora_targets or []:  # peft is content if one of them matches
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise unknown("layer in task.lora_targets", target, _kinds_of_layers(model))
    try:
        import_peft().inject_adapter_in_model(lora_configuration(settings), model)
    except ValueError as error:
        raise UsageError(f"peft cannot adapt {settings.model}: {error}") from error
    for parameter in model.parameters():
        if parameter.requires_grad:  # in 16 bits, small updates would round to nothing
            parameter.data = parameter.data.float()


def lora_configuration(settings: Settings) -> Any:
    rank = settings.lora_rank or 0
    return import_peft().LoraConfig(
        r=rank,
        lora_alpha=settings.lora_alpha or 2 * rank,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_targets or "all-linear",
        task_type="CAUSAL_LM",
    )


def _kinds_of_layers(model: nn.Module) -> list[str]:
    matrices = (name for name, value in model.named_parameters() if value.ndim == 2)
    return sorted({name.split(".")[-2] for name in matrices if "." in name})


def check_adapters_fit(model: nn.Module, weights: dict[str, Tensor], file: Path) -> None:
    """For --init_from. Other weights would go into the frozen base, which no checkpoint holds."""
    if DIGEST_KEY not in weights:
        raise UsageError(
            f"{file} holds no LoRA adapters of this project. To adapt a run's whole model, "
            "export it with --format hub, and give that folder as --task.model."
        )
    own = model.state_dict()
    if any(key not in own or own[key].shape != value.shape for key, value in weights.items()):
        raise UsageError(
            f"the adapters in {file} have another rank or other targets. Leave --task.lora_rank "
            "and --task.lora_targets out to take theirs."
        )
