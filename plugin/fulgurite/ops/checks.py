"""Input checks that several ops share. None of them waits for the GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.torch import assert_async

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")


def check_floats(name: str, tensor: Tensor, axes: Sequence[str] | None = None) -> None:
    """Require a floating-point tensor, with one dimension for each name in ``axes`` if given."""
    check_tensor(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be floating point, got {tensor.dtype}. Convert with .float().")
    if axes is not None and tensor.dim() != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(tensor.shape)}.")


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} and {other_name} must be on one device, got {tensor.device} and {other.device}. "
            "Move one with .to()."
        )


def check_shape(name: str, tensor: Tensor, shape: Sequence[int], other_name: str, other: Tensor) -> None:
    """Require the ``shape`` that goes with ``other``, and its device."""
    check_tensor(name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(
            f"{name} must have shape {list(shape)} for {other_name} of shape {list(other.shape)}, "
            f"got {list(tensor.shape)}."
        )
    check_device(name, tensor, other_name, other)


def require(conditions: Tensor, message: str) -> None:
    """Raise on the CPU unless all ``conditions`` hold; on a GPU, trip a device assert with the same words."""
    if conditions.is_cuda or torch.compiler.is_compiling():
        assert_async(conditions.all(), f"fulgurite: {message}")
    elif not conditions.all():
        raise ValueError(f"{message}.")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_flag(name: str, value: bool) -> None:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}.")


def check_number(
    name: str,
    value: float,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
) -> None:
    """Require a finite number within the given bounds."""
    if not isinstance(value, (float, int)):
        if isinstance(value, Tensor) and (value.requires_grad or value.dim() or not value.is_cpu):
            raise TypeError(
                f"{name} must be a plain number: it is one for the whole batch, and is not learned."
            )
        if isinstance(value, str) or not hasattr(type(value), "__float__"):
            raise TypeError(f"{name} must be a number, got {value!r}.")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}.")
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}.")
    if value <= above:
        raise ValueError(f"{name} must be above {above}, got {value}.")
    if value > at_most:
        raise ValueError(f"{name} must be at most {at_most}, got {value}.")


def checked_numbers(name: str, value: float | Sequence[float], **bounds: float) -> tuple[float, ...]:
    """Give one number, or a list or array of them, as a tuple; ``bounds`` are :func:`check_number`'s."""
    plain = value.flatten().tolist() if hasattr(value, "flatten") else value
    values: list = list(plain) if isinstance(plain, Sequence) and not isinstance(plain, str) else [plain]
    for number in values:
        check_number(name, number, **bounds)
    return tuple(float(number) for number in values)


def checked_pair(name: str, value: float | Sequence[float], *, at_least: float) -> tuple[float, float]:
    values = checked_numbers(name, value, at_least=at_least)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be one number or an (x, y) pair, got {value!r}.")
    return values[0], values[-1]


def checked_range(name: str, value: Sequence[float], *, at_most: float = math.inf) -> tuple[float, float]:
    values = checked_numbers(name, value, above=0, at_most=at_most)
    if len(values) != 2 or values[0] > values[1]:
        raise ValueError(f"{name} must be a (least, most) pair, got {value!r}.")
    return values[0], values[1]


def check_count(name: str, value: int) -> None:
    if not hasattr(type(value), "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")


def checked_labels(labels: Tensor, rows_name: str, rows: Tensor, classes: int, fused: bool) -> Tensor:
    """Require one integer below ``classes`` for each row, and return them as contiguous int64.

    On a GPU, a ``fused`` op's kernel asserts the range itself, which saves three launches.
    """
    check_tensor("labels", labels)
    if labels.dtype not in _LABEL_DTYPES:
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}. Convert with .long().")
    if labels.shape != rows.shape[:1]:
        raise ValueError(
            f"labels must have shape [{rows.shape[0]}], one class index for each row of {rows_name}; "
            f"got {list(labels.shape)}."
        )
    check_device("labels", labels, rows_name, rows)
    labels = labels.long().contiguous()
    if fused and labels.is_cuda and classes:
        return labels
    if labels.is_cuda or torch.compiler.is_compiling():
        require(labels < classes, "a label is not below the number of classes. Do they start at 1?")
    elif labels.numel() and (top := int(labels.max())) >= classes:
        cure = "Do they start at 1?" if top == classes else "Renumber them from 0, or add classes."
        raise ValueError(
            f"labels go up to {top}, but there are {classes} classes (0 to {classes - 1}). {cure}"
        )
    return labels
