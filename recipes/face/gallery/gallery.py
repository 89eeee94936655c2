"""Enrolling and identifying from Python."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fulgurite.data.images.decode import UnreadableImageError

from ...config import planning
from ...config.overrides import expand_home, parse
from ...data.images.convert import AnyImage
from ...errors import UserError
from ...inference.arguments import each_image, is_one, job_of
from ...inference.embedder import placed_network
from .file import model_overrides
from .model import GivenImages, Model
from .names import checked_name
from .people import People

_IMAGES_AT_ONCE = 16
_Path = str | os.PathLike[str]
_Device = str | torch.device | None


class Gallery:
    """Named faces, or products or other things, and the model that finds them again in new images.

    Example:
        ```python
        gallery = Gallery.load("people.gallery")
        gallery.enroll("Ann", ["ann1.jpg", "ann2.jpg"])
        print(gallery("party.jpg")["names"])
        ```
    """

    def __init__(self, people: People, model: Callable[[], Model]) -> None:
        self._people, self._model = people, model

    @classmethod
    def create(cls, checkpoint: _Path, *overrides: str, device: _Device = None) -> Self:
        """Start a gallery with nobody in it.

        Args:
            checkpoint: Any model that ``enroll`` takes.
            overrides: Settings as ``predict`` takes them, such as ``"data.align=false"``.
            device: By default CUDA if there is one, or else the CPU.

        Raises:
            UserError: The model or a setting cannot be used.
        """
        model = _open_model(job_of(checkpoint, overrides), device)
        return cls(People.none_yet(model), lambda: model)

    @classmethod
    def load(cls, file: _Path, *overrides: str, device: _Device = None) -> Self:
        """Read a gallery. Without ``overrides``, its model is loaded only for the first image.

        Args:
            file: As ``enroll`` or :meth:`save` wrote it.
            overrides: As for :meth:`create`. ``"checkpoint=PATH"`` says where a model has moved to.
            device: As for :meth:`create`.

        Raises:
            UserError: The file is damaged, or a setting cannot be used.
        """
        people, typed = People.read(_absolute(file)), parse(overrides)

        @cache
        def model() -> Model:
            opened = _open_model([*model_overrides(people.header.model, typed, people.path), *typed], device)
            people.accept(opened)
            return opened

        if overrides:
            model()
        return cls(people, model)

    def save(self, file: _Path) -> None:
        """Write the gallery, and replace ``file`` only once it is whole.

        Raises:
            UserError: It cannot be written, or another process has changed it since it was loaded.
        """
        self._people.write(_absolute(file))

    @property
    def names(self) -> list[str]:
        """Of the people, in the order of their enrolment."""
        return list(self._people.index.names)

    def __len__(self) -> int:
        """The number of faces."""
        return len(self._people.index)

    def enroll(self, name: str, images: AnyImage | Iterable[AnyImage], *, bgr: bool = False) -> int:
        """Add one person's images, in any form that :class:`Embedder` takes.

        Returns:
            How many are new. An image that the person is already enrolled with is passed over.

        Raises:
            UserError: An image cannot be read, has no face, or is enrolled as another. Then none is added.
        """
        if not len(files := GivenImages("enrol", enumerate(each_image(images)), bgr, checked_name(name))):
            raise UserError(f"There are no images of {name!r}. Give one or more.")
        new = self._people.embed_new(self._model(), files)
        for image, reason in new.skipped.items():
            files.refuse(image, reason)
        if new.never_alone:
            warnings.warn(new.doubts(), stacklevel=2)
        self._people.enroll(new)
        return len(new.names)

    def add(self, names: Iterable[str], embeddings: Any) -> None:
        """Add a copy of ``embeddings`` ``[N, D]`` that the gallery's model made, with a name for each."""
        rows = self._unit_rows(embeddings)
        people = [checked_name(name) for name in ([names] * len(rows) if isinstance(names, str) else names)]
        if len(people) != len(rows):
            raise UserError(
                f"There are {len(people):,} names for {len(rows):,} embeddings. Give one for each."
            )
        self._people.add(people, rows, np.zeros(len(rows), np.int64))

    def remove(self, name: str) -> None:
        """Take a person out, with all of their faces."""
        self._people.remove(name)

    def threshold(self, false_match_rate: float = 0.01) -> float:
        """The cosine above which that share of strangers get a name.

        Raises:
            UserError: The gallery is too small to estimate it, and its model has no stored threshold.
                If the model has one, that is given, with a warning.
        """
        threshold = self._people.threshold(false_match_rate)
        if self._people.header.tail is None:
            warnings.warn(self._people.too_few(), stacklevel=2)
        return threshold

    def search(self, embeddings: Any, k: int = 1) -> tuple[list[list[str]], np.ndarray]:
        """Find the ``k`` nearest people to each of ``embeddings`` ``[N, D]``, exactly and with no threshold.

        Returns:
            Their names, and their nearest faces' cosines, both ``[N, k]``, the nearest first.
        """
        self._people.require_somebody()
        if k < 1:
            raise UserError(f"k={k} must be at least 1.")
        names = self.names
        people, scores = self._people.index.search(self._unit_rows(embeddings), min(k, len(names)))
        return [[names[person] for person in row] for row in people.tolist()], scores

    def __call__(
        self,
        images: AnyImage | Iterable[AnyImage],
        *,
        false_match_rate: float = 0.01,
        threshold: float | None = None,
        bgr: bool = False,
    ) -> Any:
        """Name every face in one image or many.

        Args:
            images: In any form that :class:`Embedder` takes.
            false_match_rate: The share of strangers who may get a name.
            threshold: The cosine that a name needs, in place of that rate's.
            bgr: The arrays and tensors are in OpenCV's order of colours.

        Returns:
            A dict for one image, and a list of them for many: ``boxes`` ``[K, 4]``, ``scores`` ``[K]`` and
            ``names``, with ``"unknown"`` for a stranger.

        Raises:
            UserError: An image cannot be read, the model is not the gallery's, or there is no threshold.
        """
        self._people.require_somebody()
        if threshold is not None and not -1 <= threshold <= 1:
            raise UserError(f"threshold={threshold} must be a cosine, from -1 to 1.")
        model, numbered, kind, found = self._model(), enumerate(each_image(images)), None, []
        threshold = self.threshold(false_match_rate) if threshold is None else threshold
        while len(files := GivenImages("identify", itertools.islice(numbered, _IMAGES_AT_ONCE), bgr)):
            kind = kind or model.kind_of(files, self._people.header.kind)
            for index, faces in enumerate(self._people.identify(model, files, kind, threshold)):
                if isinstance(faces, UnreadableImageError):
                    files.refuse(files.name(index), str(faces))
                found.append(faces)
        return found[0] if is_one(images) else found

    def _unit_rows(self, embeddings: Any) -> np.ndarray:
        size = self._people.index.embedding_size
        try:
            parts = list(map(_on_host, embeddings)) if isinstance(embeddings, list | tuple) else None
            rows = np.array(parts or _on_host(embeddings), np.float32, order="C", ndmin=2)
        except (TypeError, ValueError) as error:
            raise UserError(f"The embeddings are no block of numbers. Give them as [N, {size}].") from error
        if rows.shape[1:] != (size,):
            raise UserError(f"The embeddings have the shape {list(rows.shape)}, and the model's [N, {size}].")
        lengths = np.sqrt(np.einsum("nd,nd->n", rows, rows))
        if len(broken := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            raise UserError(f"The embedding at index {broken[0]} is all zeros, or not finite. Leave it out.")
        rows /= lengths[:, None]
        return rows


def _on_host(values: Any) -> Any:
    return values.float().numpy(force=True) if isinstance(values, torch.Tensor) else values


def _absolute(file: _Path) -> Path:
    return expand_home(os.fspath(file)).absolute()


def _open_model(job: Sequence[str], device: _Device) -> Model:
    plan = planning.plan("enroll", job)
    return Model(plan, placed_network(plan, device), workers=0)
