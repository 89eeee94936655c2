"""Build the callbacks of the ``callbacks`` settings: Lightning's, and the user's own."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar
from torch import Tensor

from ...config.composition import groups
from ...config.instantiate import blame, build
from ...config.planning import Plan
from ...errors import UserError, did_you_mean
from ..task import Task
from .progress import StepProgressBar

log = logging.getLogger(__name__)

Factories = Mapping[str, Callable[..., Any]]


def find_callbacks(plan: Plan) -> Factories:
    """Import the callbacks' classes and check their arguments, which needs no data.

    A checkpoint names no class, so a user's own callback is left out of a resumed run unless its
    ``_target_`` is typed again. It leaves the plan too.
    """
    nodes, factories = plan.config["callbacks"], {}
    saved = plan.checkpoint.about.get("callbacks", []) if plan.checkpoint and plan.command == "train" else []
    for name in dict.fromkeys([*(name for name in saved if name not in groups()["callbacks"]), *nodes]):
        key, node = f"callbacks.{name}", nodes.get(name, {})
        cure = f"+{key}._target_=MODULE.CLASS"
        if isinstance(node, dict) and "_target_" in node:
            factories[name] = build(key, node | {"_partial_": True})
            continue
        nodes.pop(name, None)
        if node is None:
            continue
        if name in saved or plan.restarts:
            log.warning("%s is left out, as a checkpoint names no class. To keep it, add %s", key, cure)
        elif name in groups()["callbacks"]:
            raise UserError(f"{key} is not among this run's callbacks. Add callbacks={name}.")
        elif name == "_target_":
            raise UserError("A callback needs a name, as in +callbacks.mine._target_=MODULE.CLASS.")
        else:
            raise UserError(f"{key} names no class. Add {cure}.")
    return factories


def build_callbacks(factories: Factories, plan: Plan, trainer: Trainer, task: Task) -> list[Callback]:
    """Instantiate them, with the default progress bar unless one of them is a bar."""
    callbacks = {
        f"callbacks.{name}": _instantiate(f"callbacks.{name}", factory, plan.config["callbacks"][name], task)
        for name, factory in factories.items()
    }
    bars = [key for key, callback in callbacks.items() if isinstance(callback, ProgressBar)]
    if len(bars) > 1:
        raise UserError(f"{' and '.join(bars)} are both progress bars. Leave one out.")
    states = Counter(each.state_key for each in callbacks.values() if each.state_dict())
    for key, callback in callbacks.items():
        if states[callback.state_key] > 1:
            raise UserError(
                f"{key} would share its state with another callback. Give each its own state_key."
            )
        if isinstance(callback, EarlyStopping) and trainer.limit_val_batches == 0:
            raise UserError(f"{key} needs a validation, and this run has none. Leave it out.")
    if not plan.config["trainer"].get("enable_progress_bar", True):
        return [callback for key, callback in callbacks.items() if key not in bars]
    return [*([] if bars else [StepProgressBar()]), *callbacks.values()]


def _instantiate(key: str, factory: Callable[..., Any], given: Mapping[str, Any], task: Task) -> Callback:
    defaults: dict[str, Any] = {}
    if given.get("monitor") == "auto":
        defaults["monitor"] = task.monitor
        if "mode" not in given and given["_target_"].endswith((".EarlyStopping", ".ModelCheckpoint")):
            defaults["mode"] = task.monitor_mode  # theirs is min
    if given.get("mode") == "auto":
        if (monitor := given.get("monitor")) not in ("auto", task.monitor):
            raise UserError(
                f"Is {monitor} better when higher or lower? Add {key}.mode=max or {key}.mode=min."
            )
        defaults["mode"] = task.monitor_mode
    if given["_target_"].endswith(".EarlyStopping") and given.get("check_on_train_epoch_end") is None:
        defaults["check_on_train_epoch_end"] = False  # so that last.ckpt holds its verdict
    with blame(key):
        callback = factory(**defaults)
    if not isinstance(callback, Callback):
        raise UserError(f"{key} is a {type(callback).__name__}, which must derive from lightning.Callback.")
    return callback


class CallbackChecks(Callback):
    """Runs before the user's ``callbacks``. It words their mistakes, and resumes early stopping."""

    def __init__(self, callbacks: list[Callback], *, same_validation: bool) -> None:
        self._callbacks, self._same_validation = callbacks, same_validation
        self._stoppers = [each for each in callbacks if isinstance(each, EarlyStopping)]

    def stopping_reasons(self) -> list[str]:
        """A line for each ``EarlyStopping`` that has ended the run."""
        reasons = filter(None, (stopper.stopping_reason_message for stopper in self._stoppers))
        return [f"Stopped early. {reason.removesuffix(' Signaling Trainer to stop.')}" for reason in reasons]

    def on_load_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning would restore the old patience, and train on although it has run out."""
        for stopper in self._stoppers:
            state = checkpoint["callbacks"].get(stopper.state_key)
            if not (state and self._same_validation):
                checkpoint["callbacks"].pop(stopper.state_key, None)
                continue
            state["patience"] = stopper.patience
            if state["wait_count"] >= max(1, stopper.patience):
                trainer.should_stop = True
            else:
                state |= {"stopping_reason": 0, "stopping_reason_message": None}

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        """Refuse a monitor that is not logged: for ``val/NAME``, before the first step if possible."""
        is_partial = trainer.sanity_checking and trainer.num_sanity_val_steps != float("inf")
        if trainer.state.fn != "fit" or is_partial or not task.report.is_finite:
            return
        logged = trainer.callback_metrics
        for callback in self._callbacks:
            monitor = callback.monitor if isinstance(callback, EarlyStopping | ModelCheckpoint) else None
            if not monitor or monitor in logged:
                continue
            is_checked_now = callback in self._stoppers and not trainer.sanity_checking
            if monitor.startswith("val/") or (is_checked_now and not monitor.startswith("train")):
                raise UserError(
                    f"callbacks: {type(callback).__name__} monitors {monitor}, which is not logged."
                    f"{did_you_mean(monitor, logged)}\nChoose from {', '.join(logged)}."
                )

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        for callback in self._callbacks:
            _require_loadable(callback, callback.state_dict())

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        for callback in self._callbacks:
            _require_loadable(callback, checkpoint["callbacks"].get(callback.state_key))


def _require_loadable(callback: Callback, state: object) -> None:
    if kind := _first_unloadable_type(state):
        raise UserError(
            f"callbacks: {type(callback).__name__}.state_dict() holds a {kind}, so the checkpoint "
            "could not be loaded.\nUse tensors, and Python's numbers, text, lists and dicts."
        )


def _first_unloadable_type(value: object) -> str | None:
    """The name of a type in ``value`` that ``torch.load(weights_only=True)`` refuses."""
    kind = type(value)
    if isinstance(value, Tensor) or kind in (int, float, complex, bool, str, bytes, type(None)):
        return None
    if kind.__name__ in ("list", "tuple", "set", "Size", "dict", "OrderedDict", "Counter"):
        items: Any = value.items() if isinstance(value, dict) else value
        return next(filter(None, map(_first_unloadable_type, items)), None)
    return f"{kind.__module__}.{kind.__name__}"
