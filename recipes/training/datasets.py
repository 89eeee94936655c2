"""Build the user's own ``Dataset`` classes from the ``dataset`` and ``val_dataset`` settings."""

from collections.abc import Mapping
from typing import Any

from ..config.instantiate import build
from ..config.planning import Plan
from ..data.loading.parallel import count_workers
from ..data.loading.torch_dataset import index_dataset
from ..data.sources.files import ImageFiles
from ..errors import UserError
from ..settings import MEASURING

_REPLACES = {"dataset": ("root",), "val_dataset": ("val_root", "pairs")}  # keys of data


def build_datasets(plan: Plan) -> dict[str, ImageFiles]:
    """Those that are given, by section. A ``val_dataset`` without a class is ``dataset`` with changes."""
    if plan.command not in MEASURING:  # export builds the data too, for its thresholds
        return {}
    train, val = _given(plan, "dataset"), _given(plan, "val_dataset")
    nodes = {"dataset": train, "val_dataset": train | val if val and "_target_" not in val else val}
    datasets = {key: _build_dataset(key, node, plan.config["data"]) for key, node in nodes.items() if node}
    if train and plan.command in ("train", "check") and len(names := datasets["dataset"].class_names) < 2:
        raise UserError(f"dataset holds only one class ({names[0]}). It needs labels of two or more.")
    return datasets


def _given(plan: Plan, key: str) -> dict[str, Any]:
    return {name: x for name, x in plan.config.get(key, {}).items() if (name, x) != ("_target_", None)}


def _build_dataset(key: str, node: Mapping[str, Any], data: Mapping[str, Any]) -> ImageFiles:
    if "_target_" not in node:
        raise UserError(f"{key}.{next(iter(node))} needs the class too. Add {key}._target_=MODULE.CLASS.")
    if twin := next((name for name in _REPLACES[key] if data.get(name)), None):
        raise UserError(f"{key} takes the place of data.{twin}. Leave one of them out.")
    try:
        dataset = build(key, node)
    except (OSError, RuntimeError) as error:  # how torchvision's say that their files are missing
        raise UserError(f"{key}: {error}\nCheck the arguments of {node['_target_']}.") from error
    return index_dataset(dataset, key, count_workers(data["num_workers"]))
