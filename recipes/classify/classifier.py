"""A classify checkpoint's backbone and head, for ``predict`` and ``export``, and from Python."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..config import planning
from ..data.images.convert import AnyImage, to_rgb_array
from ..errors import UserError
from ..inference.arguments import each_image, is_one, job_of, naming_unreadable
from ..inference.embedder import placed_network
from ..inference.network import Network
from .heads import build_head


class Logits(nn.Module):
    """Maps normalised images to logits ``[B, classes]``."""

    def __init__(self, plan: planning.Plan, network: Network) -> None:
        super().__init__()
        assert plan.checkpoint
        with torch.random.fork_rng(devices=[]):  # the first weights are drawn only to be replaced
            self.backbone, self.head = network.backbone, build_head(plan, len(plan.checkpoint.class_names))
        plan.checkpoint.load_into(self)
        self.eval().requires_grad_(False).to(network.device)

    def forward(self, images: Tensor) -> Tensor:
        return self.head.logits(self.backbone(images))


class Classifier:
    """A model of ``recipe=classify`` that gives each image a score for each class.

    Attributes:
        class_names: In the order of the scores.
        multi_label: Whether an image may have any number of the classes.
        has_probabilities: Whether the scores are probabilities. An SVM's are positive for "this class".

    Example:
        ```python
        classify = Classifier.load("outputs/RUN")
        scores = classify(["a.jpg", "b.jpg"])
        first, second = classify.names(scores)
        ```
    """

    def __init__(self, plan: planning.Plan, network: Network) -> None:
        assert plan.checkpoint
        self.class_names: list[str] = plan.checkpoint.class_names
        self.multi_label: bool = bool(plan.config["data"]["multi_label"])
        self.has_probabilities: bool = plan.choices["loss"] != "svm"
        self._network, self._logits = network, Logits(plan, network)
        self._batch_size = plan.config["data"]["batch_size"]

    @classmethod
    def load(
        cls, checkpoint: str | os.PathLike[str], *overrides: str, device: str | torch.device | None = None
    ) -> Self:
        """Read a checkpoint's backbone and head.

        Args:
            checkpoint: A run's folder or a ``.ckpt`` file.
            overrides: Settings as ``predict`` takes them, such as ``"data.batch_size=64"``.
            device: By default CUDA if there is one, or else the CPU.

        Raises:
            UserError: The file or a setting cannot be used.
        """
        plan = planning.plan("predict", job_of(checkpoint, overrides))
        if plan.spec.name != "classify":
            raise UserError(
                f"{checkpoint} is of recipe={plan.spec.name}, and no classifier.\n"
                "For embeddings, use fulgurite.recipes.Embedder, and for boxes, Detector."
            )
        return cls(plan, placed_network(plan, device))

    def __call__(self, images: AnyImage | Iterable[AnyImage], *, bgr: bool = False) -> np.ndarray:
        """Score one image or many, a batch at a time.

        Args:
            images: Each a path, an open file or its bytes, a PIL image, an array ``[H, W, 3]`` or a tensor
                ``[3, H, W]``. The last two hold uint8, or floats from 0 to 1, and may be stacked.
            bgr: The arrays and tensors are in OpenCV's order of colours.

        Returns:
            Float32 ``[classes]`` for one image, and ``[N, classes]`` for many.

        Raises:
            UserError: An image cannot be used.
        """
        pixels, rows = self._read(images, bgr), [np.empty((0, len(self.class_names)), np.float32)]
        while batch := list(itertools.islice(pixels, self._batch_size)):
            rows.append(self._score(np.stack(batch)))
        return rows[1][0] if is_one(images) else np.concatenate(rows)

    def names(self, scores: np.ndarray) -> Any:
        """Name the classes that one image's scores choose, or give a list of that for many images.

        It is the best class's name or, with ``multi_label``, a list of all that are likelier there than not,
        best first.
        """
        if (scores := np.asarray(scores)).ndim not in (1, 2) or scores.shape[-1] != len(self.class_names):
            wanted = f"[{len(self.class_names)}] or [N, {len(self.class_names)}]"
            raise UserError(f"scores has the shape {list(scores.shape)}. Give what a call gave: {wanted}.")
        if scores.ndim == 2:
            return [self.names(row) for row in scores]
        if not self.multi_label:
            return self.class_names[scores.argmax()]
        chosen = np.flatnonzero(scores > (0.5 if self.has_probabilities else 0))
        return [self.class_names[label] for label in chosen[np.argsort(-scores[chosen], kind="stable")]]

    def _read(self, images: Any, bgr: bool) -> Iterator[np.ndarray]:
        for index, image in enumerate(each_image(images)):
            with naming_unreadable("classify", image, index):
                pixels = to_rgb_array(image, self._network.image_sizes, None, bgr)
            yield pixels

    def _score(self, pixels: np.ndarray) -> np.ndarray:
        scores = self._logits.head.logits(self._network(torch.from_numpy(pixels).permute(0, 3, 1, 2)))
        if self.has_probabilities:
            scores = scores.sigmoid() if self.multi_label else scores.softmax(1)
        return scores.cpu().numpy()
