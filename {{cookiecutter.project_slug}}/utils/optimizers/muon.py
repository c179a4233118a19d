"""Muon (Jordan et al., 2024) for hidden weight matrices, and AdamW for all other parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from ..sharding import whole_tensor
from ..wrappers import shard_like

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2


class Muon(Optimizer):
    """Groups with `use_muon` get orthogonalised momentum, and the others get AdamW.

    Muon's update is scaled to the usual size of AdamW's, so both share a rate and a weight decay.
    """

    works_on_shards = True
    found_inf: Tensor | None = None
    """A 0 or 1 on the device, as torch's fused optimizers take. With a 1, a step does nothing."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float,
        betas: tuple[float, float],
        eps: float,
        fused: bool,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": 0.0, "fused": fused, "use_muon": False}
        super().__init__(params, defaults)
        self.takes_found_inf = fused

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if group["use_muon"]:
                self._step_muon(parameters, group)
            elif parameters:
                self._step_adamw(parameters, group)
        return loss

    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            gradient = parameter.grad
            shrinkage = 1 - group["lr"] * group["weight_decay"]
            if self.found_inf is not None:
                gradient = torch.where(self.found_inf.bool(), state["momentum_buffer"], gradient)
                shrinkage = torch.where(self.found_inf.bool(), 1, shrinkage)
            state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
            nesterov = gradient.lerp(state["momentum_buffer"], group["momentum"])

            matrix = whole_tensor(nesterov).flatten(1)  # a convolution has a row for each filter
            update = orthogonalize(matrix).to(parameter.dtype).reshape(parameter.shape)
            scale = ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape))
            if self.found_inf is not None:
                update *= 1 - self.found_inf
            parameter.mul_(shrinkage)
            parameter.add_(shard_like(update, parameter), alpha=-group["lr"] * scale)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros(
                    (), device=parameter.device if group["fused"] else "cpu"
                )
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=group["fused"],
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def orthogonalize(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring the singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix  # so that x @ x.T is the smaller square
    x = x.float() / (x.float().norm() + 1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()  # precise enough; on most CPUs it would be slower
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    return x.T if is_tall else x


def find_hidden_matrices(model: nn.Module) -> set[Tensor]:
    """What Muon suits: the layers' weights, without embeddings, vectors and the head."""
    matrices: dict[Tensor, str] = {}
    for name, parameter in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        is_matrix = parameter.ndim >= 2 and "weight" in own_name
        layer = model.get_submodule(path)
        if is_matrix and not isinstance(layer, nn.Embedding | nn.EmbeddingBag | nn.LayerNorm):
            matrices[parameter] = path

    if not matrices or _shares_its_embedding_as_head(model, list(matrices.values())[-1]):
        return set(matrices)
    return set(list(matrices)[:-1])


def _shares_its_embedding_as_head(model: nn.Module, last_layer: str) -> bool:
    """Such a model has an embedding, and its last layer lies within one of its repeated blocks."""
    has_embedding = any(isinstance(module, nn.Embedding) for module in model.modules())
    words = last_layer.split(".")
    around = [model.get_submodule(".".join(words[:end])) for end in range(len(words) - 1)]
    return has_embedding and any(isinstance(module, nn.ModuleList) for module in around)
