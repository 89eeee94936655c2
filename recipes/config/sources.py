"""Find and open the model that a job is given. Torch is loaded only if there is one."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import registry
from ..errors import UserError
from ..spec import RecipeSpec
from .composition import flatten, groups, values_of
from .keys import key_of, marked, optional_checkpoint, source_key
from .overrides import quote
from .targets import TARGET

if TYPE_CHECKING:
    from ..checkpoints.checkpoint import Checkpoint


def checkpoint_of(command: str, overrides: Sequence[str]) -> tuple["Checkpoint | None", Path | None]:
    """The checkpoint that the command is given. Of a run that has none yet, its settings and its folder."""
    key = source_key(command) or ("checkpoint" if optional_checkpoint(command) else None)
    if key and (path := values_of([each for each in overrides if key_of(each) == key], [key]).get(key)):
        from ..checkpoints.checkpoint import read_start
        from ..checkpoints.named_models import open_named_model

        if command == "train" and (start := read_start(Path(path))):
            return start, start.path.parent
        if key == "checkpoint" and (name := _model_name(key, overrides)):
            return open_named_model(name), None
        return _open(Path(path), to_train=False, for_own_class=_names_own_backbone(overrides)), None
    if source_key(command) == "checkpoint":
        raise UserError(f"{command} needs checkpoint=PATH: a run's folder or a model's file.")
    return None, None


def starting_weights(config: dict[str, Any]) -> "Checkpoint | None":
    for key in marked(registry.recipe(config["recipe"]), "gives_weights"):
        if path := flatten(config)[key]:
            is_own = not config.get("backbone", {}).get("_target_", "").startswith("fulgurite.")
            return _open(Path(path), to_train=True, for_own_class=is_own)
    return None


def _open(path: Path, *, to_train: bool, for_own_class: bool) -> "Checkpoint":
    if path.suffix.lower() == ".onnx" and path.is_file():
        from ..checkpoints.onnx_models import read_onnx

        return read_onnx(path, to_train=to_train)
    from ..checkpoints.checkpoint import read_checkpoint

    return read_checkpoint(path, for_own_class=True) if for_own_class else read_checkpoint(path)


def _model_name(key: str, overrides: Sequence[str]) -> str | None:
    """The key's value, if that is no path but the name of a model to download."""
    if not (text := values_of([each for each in overrides if key_of(each) == key], []).get(key)):
        return None
    from ..checkpoints.named_models import is_model_name

    return str(text) if is_model_name(str(text)) else None


def with_named_weights(overrides: Sequence[str], spec: RecipeSpec) -> Sequence[str]:
    """``weights=NAME`` of a timm model is ``backbone=pretrained`` with that name and its normalisation."""
    for key in marked(spec, "gives_weights"):
        if not (name := _model_name(key, overrides)):
            continue
        if name.lower() == "sface":
            raise UserError(f"SFace cannot be trained further: it is no IResNet. Give {key}= another model.")
        typed = list(map(key_of, overrides))
        if {"backbone", "backbone.name", f"backbone{TARGET}"} & set(typed):
            raise UserError(f"{key}={name} chooses the backbone. Leave backbone out.")
        implied = [
            "backbone=pretrained",
            f"backbone.name={quote(name)}",
            "augment.mean=auto",
            "augment.std=auto",
        ]
        kept = [each for each in overrides if key_of(each) != key]
        return [*kept, *(each for each in implied if key_of(each) not in typed)]
    return overrides


def _names_own_backbone(overrides: Sequence[str]) -> bool:
    typed = {key_of(override): override.partition("=")[2] for override in overrides}
    return f"backbone{TARGET}" in typed or typed.get("backbone", "timm") not in groups()["backbone"]


def in_rgb(source: "Checkpoint | None", config: dict[str, Any]) -> "Checkpoint | None":
    """A run that started from BGR weights has RGB ones, whatever its ``preprocess`` says."""
    is_bgr = source and source.is_bare and config.get("preprocess", {}).get("bgr")
    return source.with_reversed_colors() if source and is_bgr else source
