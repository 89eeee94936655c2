"""Embeddings from Python."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from ..config import planning
from ..config.keys import refuse_unread
from ..data.faces.aligned import prominent_face
from ..data.faces.kinds import SAMPLE, Alignment
from ..data.images.convert import AnyImage, encode_image, to_rgb_array
from ..errors import UserError
from .arguments import device_or_default, each_image, is_one, job_of, naming_unreadable, typed_keys
from .inputs import alignment_of
from .network import Network


class Embedder:
    """A trained backbone that turns images into unit vectors, whose dot products are cosines.

    Example:
        ```python
        embed = Embedder.load("outputs/RUN")
        first, second = embed(["a.jpg", "b.jpg"])
        ```
    """

    def __init__(self, network: Network, batch_size: int, alignment: Alignment) -> None:
        self._network, self._batch_size, self._alignment = network, batch_size, alignment

    @classmethod
    def load(
        cls,
        checkpoint: str | os.PathLike[str],
        *overrides: str,
        device: str | torch.device | None = None,
        mirror: bool | None = None,
    ) -> Self:
        """Read a checkpoint's backbone, and none of its class centres.

        Args:
            checkpoint: A run's folder, a ``.ckpt`` file or a ``backbone.pt``.
            overrides: Settings as ``predict`` takes them, such as ``"data.batch_size=32"``.
            device: By default CUDA if there is one, or else the CPU.
            mirror: Whether to add each mirror image's embedding. By default as in the run's validation.

        Raises:
            UserError: The file or a setting cannot be used.
        """
        job = job_of(checkpoint, overrides)
        plan = planning.plan("eval", job)
        if not plan.spec.has_embeddings:
            raise UserError(
                f"{checkpoint} is of recipe={plan.spec.name}, which has no embeddings.\n"
                "For boxes, use fulgurite.recipes.Detector. Otherwise use predict."
            )
        refuse_unread("predict", plan.spec, job)
        network = placed_network(plan, device)
        network.mirror = network.mirror if mirror is None else mirror
        return cls(network, plan.config["data"]["batch_size"], alignment_of(plan))

    @property
    def embedding_size(self) -> int:
        return self._network.embedding_size

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width that images are resized or aligned to."""
        return self._network.image_sizes.decoded

    @property
    def mirror(self) -> bool:
        return self._network.mirror

    def __call__(
        self, images: AnyImage | Iterable[AnyImage], landmarks: Any = None, *, bgr: bool = False
    ) -> np.ndarray:
        """Embed one image or many, a batch at a time.

        Args:
            images: Each a path, an open file or its bytes, a PIL image, an array ``[H, W, 3]`` or a tensor
                ``[3, H, W]``. The last two hold uint8, or floats from 0 to 1, and may be stacked.
            landmarks: Five x, y for each image, ``[5, 2]`` or ``[N, 5, 2]``, by which its face is aligned.
                Without them, ``data.align`` says whether each image's most prominent face is found and
                aligned, or the whole image resized. Under ``auto``, the first images decide for the call.
            bgr: The arrays and tensors are in OpenCV's order of colours.

        Returns:
            Float32 ``[D]`` for one image, and ``[N, D]`` for many.

        Raises:
            UserError: An image or its landmarks cannot be used, or a photo has no face.
        """
        if landmarks is None:
            pixels = self._read_any(each_image(images), bgr)
        else:
            pixels = self._read(each_image(images), _checked_points(landmarks), bgr)
        rows = [np.empty((0, self.embedding_size), np.float32)]
        while batch := list(itertools.islice(pixels, self._batch_size)):
            rows.append(self._network.embed(np.stack(batch)))
        return rows[1][0] if is_one(images) else np.concatenate(rows)

    def _read_any(self, images: Iterator[AnyImage], bgr: bool) -> Iterator[np.ndarray]:
        """Each image is converted as it comes: the caller may close it, or fill its array again."""
        alignment, sizes, numbered = self._alignment, self._network.image_sizes, enumerate(images)
        are_photos, first = alignment.align is True, []
        if alignment.align == "auto" and alignment.trained_on != "other":
            for index, image in itertools.islice(numbered, SAMPLE):
                with naming_unreadable("embed", image, index):
                    first.append((image, to_rgb_array(image, sizes, None, bgr), encode_image(image, bgr)))
            are_photos = alignment.are_photos([content for *_, content in first])
        for index, (image, whole, content) in enumerate(first):
            with naming_unreadable("embed", image, index):
                pixels = (
                    prominent_face(content, sizes.decoded, cache=_is_path(image)) if are_photos else whole
                )
            yield pixels
        for index, image in numbered:
            with naming_unreadable("embed", image, index):
                if are_photos:
                    pixels = prominent_face(encode_image(image, bgr), sizes.decoded, cache=_is_path(image))
                else:
                    pixels = to_rgb_array(image, sizes, None, bgr)
            yield pixels

    def _read(self, images: Iterable[AnyImage], points: np.ndarray, bgr: bool) -> Iterator[np.ndarray]:
        count = 0
        for count, image in enumerate(images, 1):
            if count > len(points):
                break
            with naming_unreadable("embed", image, count - 1):
                pixels = to_rgb_array(image, self._network.image_sizes, points[count - 1], bgr)
            yield pixels
        if count != len(points):
            amount = "more" if count > len(points) else "fewer"
            raise UserError(f"There are {amount} images than the {len(points)} faces of landmarks.")


def placed_network(plan: planning.Plan, device: str | torch.device | None) -> Network:
    """The plan's network, on ``device``, or else where typed ``trainer`` settings or the machine say."""
    network = Network(plan)
    if typed_keys(plan, "trainer"):
        network.place(plan.config["trainer"])
        device = network.device if device is None else device
    network.to(device_or_default(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _is_path(image: AnyImage) -> bool:
    """Other images, such as a camera's frames, may never come again, and would only fill the cache."""
    return isinstance(image, str | os.PathLike)


def _checked_points(landmarks: Any) -> np.ndarray:
    """Check the landmarks, and give them as ``[N, 5, 2]``."""
    cure = "Give five rows of x, y for each image: [5, 2] or [N, 5, 2]."
    try:
        points = np.asarray(landmarks.tolist() if isinstance(landmarks, torch.Tensor) else landmarks, float)
    except (TypeError, ValueError) as error:
        raise UserError(f"landmarks is not a block of numbers. {cure}") from error
    if points.size and (points.ndim > 3 or points.shape[-2:] != (5, 2)):
        raise UserError(f"landmarks has the shape {list(points.shape)}. {cure}")
    return points.reshape(-1, 5, 2)
