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


def add_adapters(model: Any, settings: Settings) -> None:
    """In place, so that the model keeps its class, its `generate` and its blocks for FSDP2."""
    names = [name for name, _ in model.named_modules()]
    for target in settings.lora_targets or []:  # peft is content if one of them matches
        if not any(name == target or name.endswith(f".{target}") for name in names):
            matrices = (name for name, value in model.named_parameters() if value.ndim == 2)
            layers = {name.split(".")[-2] for name in matrices if "." in name}
            raise unknown("layer in task.lora_targets", target, sorted(layers))
    if settings.lora_dropout and _find_experts(model, settings):
        raise UsageError(
            "peft has no dropout for adapters on experts. Leave out --task.lora_dropout, or keep "
            "the experts frozen with --task.lora_experts false."
        )
    try:
        import_peft().inject_adapter_in_model(lora_configuration(settings, model), model)
    except ValueError as error:
        raise UsageError(f"peft cannot adapt {settings.model}: {error}") from error
    for parameter in model.parameters():
        if parameter.requires_grad:  # in 16 bits, small updates would round to nothing
            parameter.data = parameter.data.float()
    model.adapts_experts = any(type(each).__name__ == "ParamWrapper" for each in model.modules())


def lora_configuration(settings: Settings, model: Any) -> Any:
    rank, tokens = settings.lora_rank or 0, settings.lora_tokens
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    ends = ends[: 1 if ends[0].weight is ends[1].weight else 2]  # peft keeps them tied
    rows = {name: tokens for name, module in model.named_modules() if module in ends}
    return import_peft().LoraConfig(
        r=rank,
        lora_alpha=settings.lora_alpha or 2 * rank,
        lora_dropout=settings.lora_dropout,
        target_modules=settings.lora_targets or "all-linear",
        target_parameters=_find_experts(model, settings) or None,
        trainable_token_indices=rows if tokens else None,
        task_type="CAUSAL_LM",
    )


def _find_experts(model: nn.Module, settings: Settings) -> list[str]:
    """Those that are joined in one tensor, and so are no linear layers."""
    names = {
        f"{path.rpartition('.')[2]}.{name}"
        for path, module in model.named_modules()
        for name, value in module.named_parameters(recurse=False)
        if value.ndim == 3 and min(value.shape) > 1 and not isinstance(module, nn.Conv1d)
    }
    return sorted(names) if settings.lora_experts and not settings.lora_targets else []


def check_data_parallel(model: nn.Module) -> None:
    if isinstance(model, nn.DataParallel) and getattr(model.module, "adapts_experts", False):
        raise UsageError(
            "peft's adapters on experts do not work under DataParallel. Start the run with "
            "scripts/torchrun.sh, or add --parallel ddp for one GPU."
        )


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
