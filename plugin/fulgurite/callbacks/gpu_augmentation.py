"""Augmenting every batch on its device, with no change to the user's module."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from .._compat.lightning import set_logged_batch_size
from ..augmentation import Augment
from ..ops.checks import check_count, check_flag
from ..seeding import seeded_generator
from .base import Callback
from .batch_images import (
    View,
    checked_images,
    draw_views,
    images_route,
    is_one_call,
    moves_pixels,
    pack_files,
)
from .batch_keys import EACH, MissingKeyError, Route, get, naming, put, read, replace, route_to
from .followers import Followers, Keys
from .interceptor import Interceptor
from .targets import exact_entries, follow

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
    of per-image dicts. ``tv_tensors``, and each image's ``"boxes"``, ``"masks"`` and ``"keypoints"``, follow
    the images without being named. In a list of target dicts, an object that leaves its image is dropped.

    Args:
        augment: The distortions, canvas and normalisation.
        key: Where the images are: ``[N, C, H, W]``, a list of ``[C, H, W]`` or of encoded files, or
            :class:`fulgurite.data.EncodedImages`. A batch that is only images needs none.
        boxes: One key or several of other boxes: ``x1, y1, x2, y2`` in pixels, as ``[N, K, 4]``, ``[N, 4]``
            or a list of each image's. ``()`` leaves all boxes as they are.
        points: Likewise of points: ``x, y`` in pixels, ``[N, K, 2]`` or ``[N, 2]``.
        masks: Likewise of masks, ``[N, H, W]`` or ``[N, M, H, W]``.
        flip_pairs: The left and right points, such as ``[(1, 2)]``, which change places in a mirrored image.
        labels: Where the labels are, which mixup and CutMix mix with the images.
        num_classes: The width of the rows of probabilities that mixing makes of class indices.
        label_pairs: Give :class:`MixedLabels` instead of such rows, for a head of very many classes.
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
        flip_pairs: Sequence[Sequence[int]] | None = None,
        labels: int | str | None = None,
        num_classes: int | None = None,
        label_pairs: bool = False,
        stages: str | Sequence[str] = ("train",),
    ) -> None:
        if not isinstance(augment, Augment):
            raise TypeError(
                f"augment must be a fulgurite.Augment, such as Augment(flip=0.5), but is {augment!r}."
            )
        check_flag("label_pairs", label_pairs)
        if num_classes is not None:
            check_count("num_classes", num_classes)
        self.augment, self.key, self.flip_pairs = augment, key, flip_pairs
        self.labels, self.num_classes, self.label_pairs = labels, num_classes, label_pairs
        self.stages = _read_stages(stages)
        self._keys = Keys.of(key, boxes=boxes, points=points, masks=masks)
        self._check_keys()

        self._rivals: list[Keys] = []  # of the Trainer's GPUAugmentations on other images
        self._list_length: int | None = None  # of this batch's images, unless they were stacked
        self._run_seed = 0
        self._restored_seed: int | None = None
        self._place = 0  # among the Trainer's GPUAugmentations, so that two of them draw differently
        self._evaluated = 0  # batches drawn for outside training
        self._interceptors: list[Interceptor] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A callback that 0.1.0 saved has its annotations' keys as one list, and none of the later fields."""
        if "_followers" in state:
            keys = Keys(state["key"], state.pop("_followers"), set())
            state = vars(GPUAugmentation(state["augment"])) | state | {"_keys": keys}
        vars(self).update(state)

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
        alike = [other for other in trainer.callbacks if isinstance(other, GPUAugmentation)]  # type: ignore[attr-defined]
        self._place = alike.index(self)
        self._rivals = [other._keys for other in alike if str(other.key) != str(self.key)]

        self._remove_interceptors()
        pack = partial(pack_files, key=self.key)
        self._interceptors = [
            Interceptor(trainer.precision_plugin, "convert_input", self._keep_coordinates, pack),
            Interceptor(trainer.strategy, "batch_to_device", partial(self._after_transfer, trainer), pack),
        ]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._remove_interceptors()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._remove_interceptors()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":  # a resumed run has not seen the earlier validations
            self._evaluated = 0

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._list_length is not None:
            set_logged_batch_size(trainer, self._list_length)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start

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

    def _check_keys(self) -> None:
        followers = self._keys.named
        named = [
            str(key) for key in (self.key, self.labels, *(key for _, key in followers)) if key is not None
        ]
        if repeated := [one for one in named if named.count(one) > 1]:
            raise ValueError(
                f"key, labels, boxes, points and masks must differ, but {repeated[0]} is named twice."
            )
        if self.augment.mixes and self.labels is None:
            raise ValueError(
                "mixup and cutmix mix the labels too, so say where they are: for (images, labels), "
                "GPUAugmentation(augment, labels=1, num_classes=...)."
            )
        if followers and (self.augment.mixes or self.augment.policy):
            raise ValueError(
                f"{followers[0][0]} cannot follow policy, mixup or cutmix, which are for whole images'"
                " labels. Use degrees, shear, brightness and the like instead."
            )

    def _followers(self, batch: Any, images: Any, *, optional: bool) -> Followers:
        followers = Followers(batch, images, self._keys, optional=optional)
        if moves_pixels(self.augment, images):
            followers.add_unnamed(self._rivals)
        return followers

    def _keep_coordinates(self, original: Any, cast: Any) -> Any:
        """Undo the Trainer's precision cast for what follows the images: bfloat16 turns 1203 into 1200."""
        if cast is original or isinstance(original, Tensor):
            return cast
        for _, key in self._keys.named:
            with suppress(MissingKeyError):  # a transfer hook may yet put it there
                cast = replace(cast, key, read(original, key))
        with suppress(TypeError, ValueError):  # the same; what is still wrong after the transfer is said then
            images = checked_images(get(original, images_route(original, self.key)))
            if entries := exact_entries(self._followers(original, images, optional=True)):
                cast = put(cast, entries)
        return cast

    def _after_transfer(self, trainer: Trainer, _original: Any, batch: Any) -> Any:
        self._list_length = None
        if batch is None or trainer.state.stage is None:
            return batch
        stage = _STAGE_SYNONYMS.get(trainer.state.stage.value, trainer.state.stage.value)
        optional = stage == "predict"  # data to predict on has no labels
        cast = trainer.precision_plugin.convert_input

        with naming("key", self.key):
            route = images_route(batch, self.key)
            images = checked_images(get(batch, route), trainer.strategy.root_device)
        # Of any other images, the followers are looked for only after Augment's checks.
        one_call = is_one_call(self.augment, images)
        followers = self._followers(batch, images, optional=optional) if one_call else None
        with naming("key", self.key), _in_mode(self.augment, training=stage in self.stages):
            device = images[0].device if isinstance(images, list) else images.device
            generator = self._generator(trainer, stage, device) if stage in self.stages else None
            if one_call and not followers:  # nothing needs the draws, so the kernel may make them
                return put(batch, {route: cast(self.augment(images, generator=generator))})
            views = draw_views(self.augment, images, generator)
        self._list_length = None if isinstance(images, Tensor) else len(images)

        if followers is None:
            followers = self._followers(batch, images, optional=optional)
        changes = follow(followers, views, self.flip_pairs, trainer.precision)
        for view, entries in zip(views, changes, strict=True):
            # uint8 images became floats only now, after the cast that a "-true" precision makes.
            entries[route] = (
                cast(view.images) if isinstance(view.images, Tensor) else [*map(cast, view.images)]
            )
            if self.augment.mixes and self.labels is not None:
                with naming("labels", self.labels), suppress(*[MissingKeyError] * optional):
                    at = route_to(batch, self.labels)
                    entries[at] = self._mixed(get(batch, at), view, trainer)
        return put(batch, changes[0] if len(views) == 1 else _side_by_side(batch, changes))

    def _mixed(self, labels: Any, view: View, trainer: Trainer) -> Any:
        (params,) = view.draws
        if self.label_pairs or params.mix is None:
            return self.augment.pair_labels(labels, params)
        return trainer.precision_plugin.convert_input(
            self.augment.mix_labels(labels, params, self.num_classes)
        )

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


def _side_by_side(batch: Any, changes: list[dict[Route, Any]]) -> dict[Route, Any]:
    """Make a list of the views of each entry that changes. A list of target dicts is one entry."""
    batches = [put(batch, entries) for entries in changes]
    roots = {route[: route.index(EACH)] if EACH in route else route for route in changes[0]}
    return {root: [get(one, root) for one in batches] for root in roots}


@contextmanager
def _in_mode(augment: Augment, *, training: bool) -> Iterator[None]:
    """Set the mode for a moment only, since the user's module may hold the same ``Augment``."""
    previous = augment.training
    augment.train(training)
    try:
        yield
    finally:
        augment.train(previous)
