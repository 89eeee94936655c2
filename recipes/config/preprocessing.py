"""Settle the input of a model from elsewhere: from ``preprocess``, or else from its file and its family."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from .keys import is_within, key_of

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_USUAL = {"mean": 0.5, "std": 0.5, "bgr": "false"}
_FORMULA = "(pixel / 255 − mean) / std"


def settle_input(config: dict[str, Any], source: "Checkpoint | None", overrides: Sequence[str]) -> None:
    """Complete ``preprocess``, and put its mean and deviation into ``augment``, which applies them."""
    given, typed = (
        config.get("preprocess"),
        [key_of(each) for each in overrides if not each.endswith("=null")],
    )
    if given is None:
        return
    if source is None or not source.is_bare:
        for key in (key for key in typed if is_within(key, ["preprocess"])):
            raise UserError(
                f"{key} describes a model from elsewhere. A run of fulgurite takes RGB, normalised by "
                "augment.mean and augment.std.\nLeave it out."
            )
        return
    if source.network is not None:
        _settle_onnx(config, source, typed)
    if config["backbone"].get("heads") == "???":
        raise UserError(f"{source.path} does not say how many heads its attention has. Add backbone.heads=N.")
    _as_shares(given)
    known, wanted = source.preprocess, ["bgr"]
    for name in ("mean", "std"):
        if f"augment.{name}" not in typed or config["augment"][name] == "auto":
            wanted.insert(-1, name)
        elif given[name] is not None:
            raise UserError(f"preprocess.{name} and augment.{name} set the same thing. Leave one out.")
    if known:
        taken = {name: getattr(known, name) for name in wanted if given[name] is None}
        if unknown := [name for name in taken if taken[name] is None]:
            raise _ask(source, unknown)
        given |= taken
        if known.family and taken:
            words = " ".join(f"preprocess.{name}={str(value).lower()}" for name, value in taken.items())
            log.warning("Taking %s as a model of %s: %s", source.path.name, known.family, words)
    if known and (known.shift, known.scale) != (0, 1) and len(wanted) < 3:
        raise UserError(f"{source.path} normalises its own input. Set preprocess, not augment.mean and std.")
    shift, scale = (known.shift, known.scale) if known else (0, 1)
    if given["mean"] is not None:
        pairs = zip(_three(given["mean"]), _three(given["std"] or 1), strict=True)
        config["augment"]["mean"] = _one_or_three([mean + shift * std for mean, std in pairs])
    if given["std"] is not None:
        config["augment"]["std"] = _one_or_three([std / scale for std in _three(given["std"])])
    if getattr(source.network, "takes_bytes", False):
        _require_raw_pixels(config["augment"], source)


def _settle_onnx(config: dict[str, Any], source: "Checkpoint", typed: Sequence[str]) -> None:
    from ..data.images.sizes import ImageSizes

    network: Any = source.network
    for key in (key for key in typed if is_within(key, ["backbone"])):
        raise UserError(f"{source.path} is a whole network, so {key} would be ignored. Leave it out.")
    if network.size is None and "data.image_size" not in typed:
        raise UserError(
            f"{source.path} does not state the size of its input.\n"
            "Add the size that it was trained on, such as data.image_size=[112,112]."
        )
    size = ImageSizes.of(config).model_input
    if network.size not in (None, size):
        height, width = network.size
        raise UserError(f"{source.path} takes {height}×{width} images. Leave data.image_size out.")
    if network.size is None:
        network.try_out(size)
        if size == (112, 96) and "data.fit" not in typed:
            config["data"]["fit"] = "crop"
    config["backbone"] = {"embedding_size": network.embedding_size}


def _require_raw_pixels(augment: dict[str, Any], source: "Checkpoint") -> None:
    """Normalised values would be rounded to a few levels, with no sign of it but poor embeddings."""
    is_scaled = any(std == "auto" or abs(255 * std - 1) > 0.05 for std in _three(augment["std"] or 1))
    if is_scaled or any(_three(augment["mean"] or 0)):
        raise UserError(
            f"{source.path} takes uint8 pixels, and normalises them itself. Leave out mean and std."
        )


def _as_shares(given: dict[str, Any]) -> None:
    """Numbers above 1, such as 127.5 and 128, can only be meant for pixels from 0 to 255."""
    typed = {name: _three(given[name], name) for name in ("mean", "std") if given[name] is not None}
    numbers = [number for values in typed.values() for number in values]
    if max(numbers, default=0) <= 1:
        return
    if any(0 < number < 1 for number in numbers):
        raise UserError(
            f"preprocess.mean={given['mean']} and preprocess.std={given['std']} are on no one scale.\n"
            f"The model gets {_FORMULA}. Give 0.5 and 0.5, for example, or 127.5 and 127.5."
        )
    given |= {name: _one_or_three([level / 255 for level in values]) for name, values in typed.items()}


def _three(value: float | list[float], name: str = "") -> list[float]:
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, 3):
        raise UserError(f"preprocess.{name}={value} must be one number, or three for red, green and blue.")
    return values * (3 // len(values))


def _one_or_three(values: list[float]) -> float | list[float]:
    return values[0] if len(set(values)) == 1 else values


def _ask(source: "Checkpoint", unknown: Sequence[str]) -> UserError:
    keys = " ".join(f"preprocess.{name}={_USUAL[name]}" for name in unknown)
    scales = " For pixels from 0 to 255, give mean=0 and std=0.00392157." * ("std" in unknown)
    return UserError(
        f"{source.path} does not say how its input is prepared, and a wrong guess costs accuracy.\n"
        f"Add what it was trained with, such as: {keys}\n"
        f"It then gets {_FORMULA}.{scales} AdaFace's models need bgr=true."
    )
