"""Recognise a loss that is a mean, by the last operations in its graph."""

from typing import Any

from torch import Tensor

MEAN_ADVICE = (
    "Return the sum over the batch, as with reduction='sum' or .sum(): the loop divides by the "
    "whole step's count, and a mean of means would depend on the batch sizes."
)
REDUCTION_MEAN = 1  # how torch's losses record reduction="mean"


def is_a_mean(loss: Tensor, count: float) -> bool:
    """A mean for each of `count` samples makes a sum, and so may a mean with a factor."""
    factors = factors_on_means(loss)
    return 1 in factors and len(factors) <= count / 2


def factors_on_means(value: Tensor) -> list[float]:
    """The size of the constant factor on each term that is a mean. Call it before `backward`."""
    factors = []
    seen = set()
    terms: list[tuple[Any, float]] = [(value.grad_fn, 1.0)] if value.numel() == 1 else []
    while terms:
        node, factor = terms.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        operation = node.name().partition("Backward")[0]
        operands = [operand for operand, _ in node.next_functions]
        if operation == "Mean" or getattr(node, "_saved_reduction", None) == REDUCTION_MEAN:
            factors.append(factor)
        elif operation in ("Add", "Sub", "Neg", "ToCopy"):
            terms += [(operand, factor) for operand in operands]
        elif operation == "Mul" and operands[0] is None:
            terms.append((operands[1], factor * _size(node._saved_self)))
        elif operation == "Mul" and not any(operands[1:]):
            terms.append((operands[0], factor * _size(node._saved_other)))
        elif operation == "Div" and not any(operands[1:]) and _size(node._saved_other):
            terms.append((operands[0], factor / _size(node._saved_other)))
    return factors


def _size(constant: Tensor | float) -> float:
    return abs(float(constant))
