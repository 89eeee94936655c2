"""Detections from Python."""

import itertools
import numbers
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fulgurite.data import EncodedImages
from fulgurite.data.images.decode import UnreadableImageError, upright_size

from ..config import planning
from ..data.images.convert import AnyImage
from ..errors import UserError
from ..inference.arguments import device_or_default, each_image, is_one, job_of, naming_unreadable, typed_keys
from ..inference.network import one_device_trainer
from ..inference.pixels import rgb_tensor, stretched, to_pillow
from ..training.trainer import precision_of
from .decoding import Jpegs, jpeg_for_gpu, max_jpeg_bytes
from .photos import Detections, Photo
from .predictor import Predictor
from .proposals.source import method_of, select_made
from .results.thresholds import above_thresholds
from .spec import SPEC
from .student.stage import StudentStage

_VERB = "detect in"
_COMMANDS_OWN = ("input", "tags", "format", "draw", "output_dir", "data.proposals")

Numbered = Sequence[tuple[int, AnyImage]]


class Detector:
    """A trained detector that finds boxes in images, the same as ``fulgurite predict`` does.

    Example:
        ```python
        detect = Detector.load("outputs/RUN")
        found = detect("a.jpg")
        print(found["names"], found["boxes"], found["scores"])
        ```
    """

    def __init__(self, predictor: Predictor, config: Mapping[str, Any]) -> None:
        self._predictor, self._max_proposals = predictor, config["data"]["max_proposals"]
        self._method = method_of(config, predictor.device)
        if self.stage == "first":
            self._method.prepare()

    @classmethod
    def load(
        cls, checkpoint: str | os.PathLike[str], *overrides: str, device: str | torch.device | None = None
    ) -> Self:
        """Read a checkpoint's student or, if it has none, its first stage.

        Args:
            checkpoint: A ``wsddn`` run's folder or a ``.ckpt`` file.
            overrides: Settings as ``predict`` takes them, such as ``"test.stage=first"``.
            device: By default CUDA if there is one, or else the CPU.

        Raises:
            UserError: The file or a setting cannot be used.
        """
        plan = planning.plan("predict", job_of(checkpoint, overrides))
        if plan.spec.name != SPEC.name:
            cure = "Embedder.load or predict" if plan.spec.has_embeddings else "predict"
            raise UserError(f"{checkpoint} is of recipe={plan.spec.name}, which finds no boxes. Use {cure}.")
        for key in typed_keys(plan, *_COMMANDS_OWN):
            raise UserError(f"{key}= is for `fulgurite predict`, and Detector would ignore it. Leave it out.")
        node = plan.config["trainer"]
        if typed_keys(plan, "trainer"):
            trainer = one_device_trainer(node | {"benchmark": None, "deterministic": None})  # both are global
            device = trainer.strategy.root_device if device is None else device
            node = node | {"precision": node["precision"] and trainer.precision}
        device = device_or_default(device)
        precision = str(precision_of(node | {"accelerator": device.type}))
        return cls(Predictor(plan, device, precision), plan.config)

    @property
    def class_names(self) -> list[str]:
        """What ``labels`` index."""
        return list(self._predictor.class_names)

    @property
    def thresholds(self) -> dict[str, float]:
        """The score that a box must be above, by its class's name."""
        return dict(zip(self.class_names, self._predictor.thresholds.tolist(), strict=True))

    @property
    def stage(self) -> str:
        """``"student"``, or ``"first"``, which makes proposals for each image and is far slower."""
        return self._predictor.stage_name

    def __call__(
        self, images: AnyImage | Iterable[AnyImage], *, threshold: float | None = None, bgr: bool = False
    ) -> Any:
        """Detect in one image or many, a batch at a time.

        Args:
            images: Each a path, an open file or its bytes, a PIL image, an array ``[H, W, 3]`` or a tensor
                ``[3, H, W]``. The last two hold uint8, or floats from 0 to 1, and may be stacked.
            threshold: One score for all classes, in place of ``thresholds``.
            bgr: The arrays and tensors are in OpenCV's order of colours.

        Returns:
            A dict for one image, and a list of them for many. Best first, it has ``boxes`` (x1, y1, x2, y2 in
                the upright image's pixels, float32 ``[K, 4]``), ``scores`` (float32 ``[K]``) and ``labels``
                (int64 ``[K]``), all on the CPU, and the labels' ``names`` as a list.

        Raises:
            UserError: An image or the threshold cannot be used.
        """
        predictor, thresholds = self._predictor, self._predictor.thresholds
        if threshold is not None:
            if not isinstance(threshold, numbers.Real) or not 0 <= threshold <= 1:
                raise UserError(f"threshold={threshold!r} must be a number from 0 to 1, or None.")
            thresholds = np.full_like(thresholds, threshold)
        waiting, results = enumerate(each_image(images)), []
        while batch := list(itertools.islice(waiting, predictor.batch_size)):
            if isinstance(predictor.stage, StudentStage):
                found = self._with_student(predictor.stage, batch, bgr)
            else:
                found = self._with_first_stage(batch, bgr)
            results += [self._as_dict(above_thresholds(each, thresholds)) for each in found]
        return results[0] if is_one(images) else results

    def _with_student(self, stage: StudentStage, batch: Numbered, bgr: bool) -> list[Detections]:
        device, square, read, jpegs = self._predictor.device, [(stage.side, stage.side)], {}, {}
        max_bytes = max_jpeg_bytes(device)
        for index, image in batch:
            file = Path(image).expanduser() if isinstance(image, str | os.PathLike) else image
            if isinstance(file, Path | bytes) and (jpeg := jpeg_for_gpu(file, square, max_bytes)):
                jpegs[index] = jpeg
                continue
            with naming_unreadable(_VERB, image, index):
                read[index] = stretched(image, stage.side, device, bgr)
        if jpegs:
            resized = Jpegs(EncodedImages(jpegs.values()), [square] * len(jpegs), device).resized()
            for (index, jpeg), own in zip(jpegs.items(), resized, strict=True):
                read[index] = own, (jpeg.height, jpeg.width)
        pixels, sizes = zip(*(read[index] for index, _ in batch), strict=True)
        with self._predictor.autocast():
            return stage.detect_in(torch.stack(pixels), sizes)

    def _with_first_stage(self, batch: Numbered, bgr: bool) -> list[Detections]:
        """It reads files, so other images are written for the while. No proposals are cached."""
        photos, proposals = [], []
        with tempfile.TemporaryDirectory() as folder:
            for index, image in batch:
                with naming_unreadable(_VERB, image, index):
                    path = _as_file(image, Path(folder, str(index)), bgr)
                    photos.append(Photo(path, path.name, index, upright_size(path)))
            with closing(self._method.propose(photos, cached=lambda _: None, keep=lambda *_: None)) as made:
                for (index, image), photo, rows in zip(batch, photos, made, strict=True):
                    with naming_unreadable(_VERB, image, index):
                        if isinstance(rows, UnreadableImageError):
                            raise rows
                    proposals.append(select_made(rows, photo.size, self._max_proposals))
            found = dict(self._predictor.detect(photos, proposals))
        return [found[place] for place in range(len(photos))]

    def _as_dict(self, found: Detections) -> dict[str, Any]:
        tensors = {name: torch.from_numpy(getattr(found, name)) for name in ("boxes", "scores", "labels")}
        return tensors | {"names": [self._predictor.class_names[label] for label in found.labels]}


def _as_file(image: AnyImage, spare: Path, bgr: bool) -> Path:
    """The image's own file, or else ``spare`` with the image in it."""
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().absolute()
    if isinstance(image, bytes):
        spare.write_bytes(image)
    else:
        to_pillow(rgb_tensor(image, torch.device("cpu"), bgr)).save(spare, "PPM")
    return spare
