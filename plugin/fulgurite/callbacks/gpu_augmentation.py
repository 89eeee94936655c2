"""Augmenting every batch on its device, with no change to the user's module."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..augmentation import Augment
from ..seeding import seeded_generator
from .base import Callback
from .batch_keys import Key, MissingKeyError, read, replace
from .interceptor import Interceptor

_STAGES = ("train", "validate", "test", "predict")
_STAGE_SYNONYMS = {"val": "validate", "validation": "validate", "sanity_check": "validate"}
_STEP_METHODS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}
_STATE_VERSION = 1


class GPUAugmentation(Callback):
    """Apply an :class:`Augment` to each batch, after its transfer to the device.

    The draws depend on the seed, the rank and the number of batches seen, and on no global generator.
    So ranks differ, and a resumed run draws what the unbroken one would have.

    A key is a position, a name, or a dotted path such as ``"1.boxes"``, which also reaches into a list
    of per-image dicts. ``boxes``, ``points`` and ``masks`` each take one key or several, and what they
    name is a tensor or a list of per-image tensors.

    Args:
        augment: The distortions, canvas and normalisation.
        key: Where the images are, ``[N, C, H, W]``. A batch that is a bare tensor needs none.
        boxes: Where the boxes are: ``x1, y1, x2, y2`` in pixels, ``[N, K, 4]`` or ``[N, 4]``.
        points: Where the points are: ``x, y`` in pixels, ``[N, K, 2]`` or ``[N, 2]``.
        masks: Where the masks are, ``[N, H, W]`` or ``[N, M, H, W]``.
        stages: Which of ``"train"``, ``"validate"``, ``"test"`` and ``"predict"`` are distorted.
            The others are only centred and normalised.

    Example:
        ```python
        trainer = Trainer(callbacks=[GPUAugmentation(Augment(flip=0.5, mean=0.5, std=0.5))])
        ```
    """

    def __init__(
        self,
        augment: Augment,
        *,
        key: int | str = 0,
        boxes: int | str | Sequence[int | str] | None = None,
        points: int | str | Sequence[int | str] | None = None,
        masks: int | str | Sequence[int | str] | None = None,
        stages: str | Sequence[str] = ("train",),
    ) -> None:
        if not isinstance(augment, Augment):
            raise TypeError(
                f"augment must be a fulgurite.Augment, such as Augment(flip=0.5), but is {augment!r}."
            )
        self.augment = augment
        self.key = key
        self.stages = _read_stages(stages)
        self._followers = [
            (kind, one)
            for kind, keys in (("boxes", boxes), ("points", points), ("masks", masks))
            if keys is not None
            for one in ([keys] if isinstance(keys, int | str) else keys)
        ]
        named = [str(key), *(str(one) for _, one in self._followers)]
        if repeated := [one for one in named if named.count(one) > 1]:
            raise ValueError(f"key, boxes, points and masks must differ, but {repeated[0]} is named twice.")

        self._run_seed = 0
        self._restored_seed: int | None = None
        self._place = 0  # among the Trainer's GPUAugmentations, so that two of them draw differently
        self._evaluated = 0  # batches drawn for outside training
        self._interceptors: list[Interceptor] = []

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}{ {'key': self.key} }"  # as Lightning's own callbacks spell theirs

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in _STEP_METHODS[stage]:
            if "dataloader_iter" in inspect.signature(getattr(pl_module, name)).parameters:
                raise ValueError(
                    f"GPUAugmentation never sees the batches of {name}(dataloader_iter)."
                    " Take `batch` there instead, or call the Augment yourself."
                )
        # Only rank 0's state is saved, so all ranks must start from its seed.
        self._run_seed = trainer.strategy.broadcast(torch.initial_seed() % 2**63)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._place = [other for other in callbacks if isinstance(other, GPUAugmentation)].index(self)

        self._remove_interceptors()
        self._interceptors = [
            Interceptor(trainer.precision_plugin, "convert_input", self._keep_coordinates),
            Interceptor(trainer.strategy, "batch_to_device", partial(self._after_transfer, trainer)),
        ]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._remove_interceptors()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_interceptors()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":  # a resumed run has not seen the earlier validations
            self._evaluated = 0

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not state_dict: Lightning would refuse two instances on one key, though they share this seed.
        state = {"version": _STATE_VERSION, "seed": self._default_seed}
        checkpoint.setdefault("callbacks", {})[self.state_key] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > _STATE_VERSION:
            raise ValueError(
                "This checkpoint's GPUAugmentation is from a later Fulgurite. Upgrade to load it."
            )
        self._restored_seed = state_dict["seed"]

    @property
    def _default_seed(self) -> int:
        return self._run_seed if self._restored_seed is None else self._restored_seed

    def _remove_interceptors(self) -> None:
        while self._interceptors:
            self._interceptors.pop().remove()

    def _keep_coordinates(self, original: Any, cast: Any) -> Any:
        """Undo the Trainer's precision cast for what follows the images: bfloat16 turns 1203 into 1200."""
        for _, key in self._followers:
            if cast is not original:
                with suppress(MissingKeyError):  # a transfer hook may yet put it there
                    cast = replace(cast, key, read(original, key))
        return cast

    def _after_transfer(self, trainer: Trainer, _original: Any, batch: Any) -> Any:
        if batch is None or trainer.state.stage is None:
            return batch
        stage = _STAGE_SYNONYMS.get(trainer.state.stage.value, trainer.state.stage.value)
        bare = isinstance(batch, Tensor)

        with _naming("key", self.key), _in_mode(self.augment, training=stage in self.stages):
            images = batch if bare else read(batch, self.key)
            if not isinstance(images, Tensor):
                raise TypeError(
                    f"found a {type(images).__name__}, not images. Name the entry that holds them,"
                    " stacked into one [N, C, H, W] tensor by the DataLoader's collate_fn."
                )
            generator = self._generator(trainer, stage, images.device) if stage in self.stages else None
            params = self.augment.sample(images, generator=generator)
            # uint8 images became floats only now, after the cast that a "-true" precision makes.
            augmented = trainer.precision_plugin.convert_input(self.augment(images, params))
        batch = augmented if bare else replace(batch, self.key, augmented)

        image_size = (images.shape[-2], images.shape[-1])
        movers = {
            "boxes": partial(self.augment.move_boxes, params=params, image_size=image_size),
            "points": partial(self.augment.move_points, params=params, image_size=image_size),
            "masks": partial(self.augment.move_masks, params=params),
        }
        optional = (MissingKeyError,) if stage == "predict" else ()  # data to predict on has no labels
        for kind, key in self._followers:
            with _naming(kind, key), suppress(*optional):
                if (value := read(batch, key)) is not None:
                    _check_follower(kind, value, image_size, trainer.precision)
                    moved = movers[kind](value if isinstance(value, Tensor) else list(value))
                    batch = replace(batch, key, tuple(moved) if isinstance(value, tuple) else moved)
        return batch

    def _generator(self, trainer: Trainer, stage: str, device: torch.device) -> torch.Generator:
        """Give this batch's own generator."""
        # Lightning saves this count itself. Unlike global_step, it moves on under gradient accumulation.
        trained = trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]
        evaluated = 0
        if stage != "train":
            evaluated = self._evaluated = self._evaluated + 1
        seed = self._default_seed if self.augment.seed is None else self.augment.seed
        return seeded_generator(device, seed, trainer.global_rank, self._place, trained, evaluated)


def _read_stages(stages: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(
        _STAGE_SYNONYMS.get(name, name) for name in ([stages] if isinstance(stages, str) else stages)
    )
    if unknown := [name for name in names if name not in _STAGES]:
        raise ValueError(f"stages has {unknown[0]!r}, but the stages are {', '.join(map(repr, _STAGES))}.")
    return names


def _check_follower(kind: str, value: Any, image_size: tuple[int, int], precision: str) -> None:
    """Refuse what would be moved wrongly without a word. ``Augment`` checks the rest."""
    for part in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(part, Tensor):
            raise TypeError(f"found a {type(part).__name__}, but {kind} are a tensor or a list of tensors.")
        if (
            kind != "masks"
            and part.dtype in (torch.float16, torch.bfloat16)
            and precision.endswith("16-true")
        ):
            raise TypeError(
                f"precision={precision!r} has rounded these {kind} to {part.dtype}."
                " Have the DataLoader yield them in float32 under this key, rather than a transfer hook."
            )
        if kind == "masks" and part.numel() and part.shape[-2:] != image_size:
            raise ValueError(
                f"masks of shape {list(part.shape)} do not end in the images' height and width,"
                f" {list(image_size)}. Resize them to match, with any channels first."
            )
        layout = getattr(getattr(part, "format", None), "name", "XYXY")  # torchvision's BoundingBoxes
        if layout != "XYXY":
            raise ValueError(f"the boxes are {layout}. Convert them with ConvertBoundingBoxFormat('XYXY').")


@contextmanager
def _naming(argument: str, key: Key) -> Iterator[None]:
    """Say in an error which of the callback's arguments led to it."""
    prefix = f"GPUAugmentation({argument}={key!r})"
    try:
        yield
    except MissingKeyError as error:
        raise ValueError(f"{prefix}: {error}. Set {argument} to an entry of the batch.") from None
    except (TypeError, ValueError) as error:
        error.args = (f"{prefix}: {error}",)
        raise


@contextmanager
def _in_mode(augment: Augment, *, training: bool) -> Iterator[None]:
    """Set the mode for a moment only, since the user's module may hold the same ``Augment``."""
    previous = augment.training
    augment.train(training)
    try:
        yield
    finally:
        augment.train(previous)
