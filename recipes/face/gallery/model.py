"""A gallery's model at work: from a set of images to the embeddings of their faces."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size

from ...config.planning import Plan
from ...data.faces import yunet
from ...data.faces.aligned import AlignedFiles, use_one_core
from ...data.faces.crops import crop_face
from ...data.faces.detection import detect_faces, find_faces
from ...data.faces.kinds import Kind
from ...data.images.convert import AnyImage, encode_image
from ...data.images.resized import decode_image
from ...data.images.sizes import ImageSizes
from ...data.loading.parallel import count_workers, map_images
from ...data.sources.files import ImageFiles
from ...inference.arguments import naming_unreadable, typed_keys
from ...inference.inputs import alignment_of, require_finite
from ...inference.network import Network
from ...settings import Fit
from .record import ModelRecord, is_remembered

_PHOTOS_A_CHUNK = 2  # so that a few large photos occupy all cores too


class Faces(NamedTuple):
    """Those of one image: ``boxes`` ``[K, 4]``, and their pixels or their embeddings as ``rows``."""

    boxes: np.ndarray
    rows: np.ndarray


class GivenImages(ImageFiles):
    """A Python caller's images, with their indices, all of one ``label``.

    Each is encoded as it comes: the caller may close it, or fill its array again.
    """

    def __init__(self, verb: str, images: Iterable[tuple[int, AnyImage]], bgr: bool, label: str = "") -> None:
        self._verb, self._contents = verb, []
        self._given: dict[str, tuple[AnyImage, int]] = {}
        for index, image in images:
            with naming_unreadable(verb, image, index):
                self._contents.append(encode_image(image, bgr))
            self._given[f"image {index}"] = image, index
        super().__init__(Path(), ((name, label) for name in self._given))

    def encoded(self, index: int) -> bytes:
        return self._contents[index]

    def read(self, index: int, size: tuple[int, int], fit: Fit) -> np.ndarray:
        return decode_image(io.BytesIO(self.encoded(index)), size, fit)

    def refuse(self, name: str, reason: str) -> None:
        with naming_unreadable(self._verb, *self._given[name]):
            raise UnreadableImageError(reason)


class Model:
    """A network that is on its device, with the settings of its ``plan``. ``workers`` read the images."""

    def __init__(self, plan: Plan, network: Network, workers: int) -> None:
        self.network, self.workers, self._plan = network, workers, plan
        self._batch_size = plan.config["data"]["batch_size"]
        checkpoint, overrides = plan.config["checkpoint"], list(filter(is_remembered, plan.overrides))
        self.record = ModelRecord(checkpoint, overrides, network.fingerprint, network.stored_threshold)

    @classmethod
    def of_command(cls, plan: Plan) -> Self:
        network = Network(plan)
        network.place(plan.config["trainer"])
        return cls(plan, network, count_workers(plan.config["data"]["num_workers"]))

    def kind_of(self, files: ImageFiles, enrolled: Kind | None) -> Kind:
        """What ``files`` are taken as: as typed, or else as the ``enrolled``. Crops may meet photos."""
        alignment = alignment_of(self._plan)
        if enrolled and not typed_keys(self._plan, "data.align", "data.kind"):
            if enrolled != "crops":
                return enrolled
            alignment = replace(alignment, align="auto", trained_on=enrolled)
        elif self._plan.config["data"]["kind"] is None:  # a run without that record may be of faces
            alignment = replace(alignment, trained_on=None)
        return alignment.kind_of(files) or "other"

    def every_face(self, files: ImageFiles, kind: Kind) -> Iterator[Faces | UnreadableImageError]:
        """Embed all faces of each photo, or else each whole image."""
        if kind != "photos":
            return self.one_each(files, range(len(files)))
        yunet.detector()  # once, and before the workers start
        work = partial(_cut_all, files, self.network.image_sizes.decoded)
        cut = map_images(work, range(len(files)), self.workers, "Finding faces", chunk_size=_PHOTOS_A_CHUNK)
        return self._embed(zip(map(files.name, range(len(files))), cut, strict=True))

    def one_each(self, files: ImageFiles, indices: Sequence[int]) -> Iterator[Faces | UnreadableImageError]:
        """Embed these images as ``files`` reads them."""
        read = map_images(partial(_read, files, self.network.image_sizes), indices, self.workers, "Embedding")
        return self._embed(zip(map(files.name, indices), read, strict=True))

    def _embed(
        self, images: Iterable[tuple[str, Faces | UnreadableImageError]]
    ) -> Iterator[Faces | UnreadableImageError]:
        images = iter(images)
        while chunk := list(itertools.islice(images, self._batch_size)):
            crops = [(name, crop) for name, each in chunk if isinstance(each, Faces) for crop in each.rows]
            parts = [np.empty((0, self.network.embedding_size), np.float32)]
            for start in range(0, len(crops), self._batch_size):
                names, pixels = zip(*crops[start : start + self._batch_size], strict=True)
                parts.append(self.network.embed(np.stack(pixels)))
                require_finite(parts[-1], list(names))
            embeddings = np.concatenate(parts)
            for _, each in chunk:
                if isinstance(each, Faces):
                    rows, embeddings = np.split(embeddings, [len(each.boxes)])
                    each = each._replace(rows=rows)
                yield each


def _read(files: ImageFiles, sizes: ImageSizes, index: int) -> Faces:
    pixels = files.read(index, sizes.decoded, sizes.fit)[None]
    if isinstance(files, AlignedFiles):
        return Faces(files.boxes[index, None], pixels)
    height, width = upright_size(io.BytesIO(files.encoded(index)))
    return Faces(np.array([[0.0, 0, width, height]]), pixels)


def _cut_all(files: ImageFiles, size: tuple[int, int], index: int) -> Faces:
    use_one_core()
    photo = decode_upright(io.BytesIO(content := files.encoded(index)))
    # A camera's frames never come again, and would only fill the cache.
    faces = detect_faces(photo) if isinstance(files, GivenImages) else find_faces(content)
    crops = np.array([crop_face(photo, face.points, size) for face in faces], np.uint8)
    return Faces(np.array([face.box for face in faces]).reshape(-1, 4), crops)
