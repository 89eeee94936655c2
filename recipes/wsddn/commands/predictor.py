"""Run a checkpoint's detector on new photos."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from ...config.planning import Plan
from ...data.loading.parallel import count_workers
from ...inference.device import one_device_trainer
from ..batches import PhotoReader
from ..builder import build_model
from ..photos import Detections, Photo

log = logging.getLogger(__name__)


class Predictor:
    """A loaded detector, on the one device that the ``trainer`` settings choose.

    Attributes:
        thresholds: Each class's least score, float32 ``[C]``.
    """

    def __init__(self, plan: Plan) -> None:
        assert plan.checkpoint
        self._batch_size = plan.config["data"]["batch_size"]
        self._workers = count_workers(plan.config["data"]["num_workers"])
        trainer = one_device_trainer(plan.config["trainer"])
        self._device, self._autocast = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        self.class_names = plan.checkpoint.class_names
        self._model = model = build_model(plan, len(self.class_names), trainer.precision)
        modules = nn.ModuleDict({"backbone": model.extractor.trunk, "detector": model.detector})
        plan.checkpoint.load_into(modules)
        self.thresholds: np.ndarray = model.detector.thresholds.numpy().copy()
        self.category_ids: list[int] = model.detector.category_ids.tolist()
        modules.eval().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def detect(
        self, photos: Sequence[Photo], proposals: Sequence[np.ndarray]
    ) -> Iterator[tuple[int, Detections]]:
        """Give each readable photo's index and detections, in no particular order."""
        model = self._model
        reader = PhotoReader(
            photos, proposals, len(self.class_names), (), self._workers, self._device.type == "cuda"
        )
        for batch in reader.read(model.inference.requests(photos, self._batch_size)):
            for path, reason in batch.failures.items():
                log.warning("Skipping %s: %s.", path, reason)
            with self._autocast():
                found = list(
                    model.inference.detect(batch.to(self._device), photos, model.extractor, model.detector)
                )
            yield from found
