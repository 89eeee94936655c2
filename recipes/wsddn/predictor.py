"""A checkpoint's answering stage, ready to detect: for ``predict``, ``export`` and ``Detector``."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from ..config.planning import Plan
from ..data.loading.parallel import count_workers
from ..inference.arguments import typed_keys
from ..inference.network import autocast
from .batches import PhotoReader
from .builder import Model, Stage, answering_stage, build_model
from .photos import Detections, Photo
from .student.stage import StudentStage

log = logging.getLogger(__name__)

_GPU_BATCH = 16  # a GPU runs fewer of the student's images quicker than they are launched


def load_stage(plan: Plan, precision: str) -> tuple[Model, Stage]:
    """The checkpoint's model on the CPU, and its stage that answers."""
    assert plan.checkpoint
    with torch.random.fork_rng(devices=[]):  # the first weights are drawn only to be replaced
        model = build_model(plan, len(plan.checkpoint.class_names), precision)
    plan.checkpoint.load_into(model.modules().eval().requires_grad_(False))
    return model, answering_stage(plan, model)


class Predictor:
    """A checkpoint's detector on one device.

    Attributes:
        stage_name: As ``test.stage`` has it.
        thresholds: Each class's own, unless the plan has one ``threshold`` for all.
    """

    def __init__(self, plan: Plan, device: torch.device, precision: str) -> None:
        assert plan.checkpoint
        data, (model, self.stage) = plan.config["data"], load_stage(plan, precision)
        self.device, self._precision, self._workers = device, precision, count_workers(data["num_workers"])
        self.class_names = plan.checkpoint.class_names
        self.category_ids: list[int] = model.detector.category_ids.tolist()
        self.thresholds: np.ndarray = self.stage.thresholds.numpy().copy()
        if plan.config["threshold"] is not None:
            self.thresholds[:] = plan.config["threshold"]
        self.stage_name, self.batch_size = "first", data["batch_size"]
        used: nn.Module = nn.ModuleList([model.extractor.trunk, model.detector])
        if isinstance(self.stage, StudentStage):
            self.stage_name, used = "student", self.stage.network
            if device.type == "cuda" and not typed_keys(plan, "data.batch_size"):
                self.batch_size = max(self.batch_size, _GPU_BATCH)
        used.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self._precision)

    def detect(
        self, photos: Sequence[Photo], proposals: list[np.ndarray] | None
    ) -> Iterator[tuple[int, Detections]]:
        """Give each readable photo's index and detections. Only the student keeps to their order."""
        reader = PhotoReader(
            photos, proposals, len(self.class_names), workers=self._workers, device=self.device
        )
        for batch in reader.read(self.stage.requests(photos, self.batch_size)):
            for path, reason in batch.failures.items():
                log.warning("Skipping %s: %s.", path, reason)
            with self.autocast():
                found = self.stage.detect(batch.to(self.device), photos)
            yield from found.items()
