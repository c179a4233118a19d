"""Whether an optimizer skips its step when its `found_inf` is 1, which torch does not promise."""

import torch
from torch.optim import Optimizer


def takes_found_inf(optimizer: Optimizer) -> bool:
    """It tries one of that class. If torch renamed the flag, a NaN would be applied unseen."""
    if hasattr(optimizer, "takes_found_inf"):  # as our Muon says of itself
        return optimizer.takes_found_inf
    if not optimizer.defaults.get("fused"):
        return False
    try:
        return _skips_a_step(type(optimizer), optimizer.param_groups[0]["params"][0].device)
    except Exception:  # such as a subclass with other arguments
        return False


def _skips_a_step(kind: type, device: torch.device) -> bool:
    weight = torch.ones(2, device=device)
    trial = kind([weight], lr=0.1, fused=True)

    def step(gradient: float, found_inf: float) -> list[object]:
        weight.grad = torch.full_like(weight, gradient)
        trial.found_inf = torch.tensor(found_inf, device=device)
        trial.step()
        return [each.tolist() for each in (weight, *trial.state[weight].values())]

    return step(gradient=1.0, found_inf=0.0) == step(gradient=torch.nan, found_inf=1.0)
