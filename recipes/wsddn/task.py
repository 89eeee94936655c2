"""Train the detector on tags, and measure what it finds."""

import functools
from collections.abc import Mapping
from itertools import compress, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL.Image import Image
from torch import Tensor
from tqdm import tqdm

from ..checkpoints.checkpoint import Checkpoint
from ..data.sources.files import ImageFiles
from ..data.splits.digests import are_among, read_digests
from ..tracking.report import TRAIN_SET, Report
from ..training.image_task import ImageTask
from .batches import Batch
from .builder import Model
from .data import DetectionData
from .photos import Detections, Photo
from .results import visualize
from .results.metrics import evaluate

_CHOSEN_ON = "thresholds_chosen_on"


class DetectionTask(ImageTask):
    """The checkpoint's weights are ``backbone.*`` and ``detector.*``.

    It also has the digests of the photos that the thresholds were chosen on, so that those are never
    judged by them. Where it does not say, that may be any photo.
    """

    def __init__(
        self, config: Mapping[str, Any], model: Model, data: DetectionData, checkpoint: Checkpoint | None
    ) -> None:
        super().__init__(config, model.extractor.trunk)
        self.detector, self.parts, self.data = model.detector, model, data
        has_boxes = any(photo.truth and not photo.truth.difficult.all() for photo in data.photos["val"])
        self.monitor = "val/map" if has_boxes else "val/tag_map"
        self._found: dict[int, Detections] = {}
        self._has_corloc = False
        chosen_on = checkpoint.about.get(_CHOSEN_ON) if checkpoint else torch.empty(0, dtype=torch.int64)
        self._chosen_on = chosen_on.numpy().copy() if isinstance(chosen_on, Tensor) else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._chosen_on is not None:
            checkpoint["fulgurite"][_CHOSEN_ON] = torch.from_numpy(self._chosen_on)

    def lr_factors(self) -> dict[torch.nn.Module, float]:
        trunk = self.parts.extractor.trunk
        return {trunk: trunk.lr_factor, **self.detector.lr_factors()}

    def build_optimizer(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Give the biases groups of their own, in place: checkpoints hold moments by position."""
        solver = self.config["solver"]
        if solver["bias_lr_factor"] == 1 and solver["bias_decay"]:
            return super().build_optimizer(groups)
        biases = {parameter for name, parameter in self.named_parameters() if name.endswith(".bias")}
        split = []
        for group in groups:
            factor = group.get("lr_factor", 1) * solver["bias_lr_factor"]
            for_biases = {"lr": factor * self.config["optimizer"].get("lr"), "lr_factor": factor}
            if not solver["bias_decay"]:
                for_biases["weight_decay"] = 0.0
            for is_bias, run in groupby(group["params"], biases.__contains__):
                split.append(group | {"params": list(run)} | (for_biases if is_bias else {}))
        return super().build_optimizer(split)

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        places = {p: place for place, part in enumerate(self.lr_factors()) for p in part.parameters()}
        return sorted(super().trained_parameters(), key=lambda parameter: places.get(parameter, -1))

    def plot_batch(self, batch: Batch) -> Image:
        return visualize.augmented_sheet(self.parts, batch)

    def training_step(self, batch: Batch) -> dict[str, Tensor]:
        trace = self.detector.context.needs_image_gradient
        seen = self.parts.extractor(batch, batch.rounds[0], distort=self.parts.distorts, trace=trace)
        images = list(seen.images.values())
        return self.detector(
            seen.features, seen.regions, batch.tags, images, with_diagnostics=self.is_logging_step()
        )

    def on_validation_epoch_start(self) -> None:
        self._found = {}

    def validation_step(self, batch: Batch) -> None:
        self._found.update(self.parts.detect(batch, self.data.photos["val"]))

    def on_validation_epoch_end(self) -> None:
        # CorLoc takes a pass over the training photos, so a run measures it at its end only.
        self._has_corloc = self.trainer.state.fn != "fit" or self.is_last_step()
        self.log_report(self._evaluate())

    def complete_report(self) -> None:
        if not self._has_corloc:
            self._has_corloc = True
            self.report = self._evaluate()

    def _evaluate(self) -> Report:
        val, found = self._gather(self._found, "val")
        if not all(np.isfinite(each.top_scores).all() for each in found):
            return Report.not_finite("scores")
        fitting = self.trainer.state.fn == "fit"
        train, found_in_train = self._gather(self._detect_in_train(), "train")
        score = functools.partial(
            evaluate,
            self.data.collection.class_names,
            eleven_point=self.parts.inference.eleven_point,
            thresholds=None if fitting else self.detector.thresholds.cpu().numpy(),
            chosen_here=self._chosen_on is None or bool(are_among(self._val_digests, self._chosen_on).any()),
            proposals={
                photo: boxes
                for split, photos in self.data.photos.items()
                for photo, boxes in zip(photos, self.data.proposals[split], strict=True)
            },
        )
        is_trained_on = np.array([photo in self.data.collection.val_trained_on for photo in val])
        held_out = list(compress(val, ~is_trained_on)), list(compress(found, ~is_trained_on))
        report, thresholds = score(*held_out, train, found_in_train)
        if is_trained_on.any():
            train_report, on_train_set = score(
                list(compress(val, is_trained_on)), list(compress(found, is_trained_on))
            )
            if is_trained_on.all():
                corloc = {name: value for name, value in report.metrics.items() if TRAIN_SET in name}
                lines = [line for line in report.lines if line.startswith("CorLoc")]
                report, thresholds = Report(corloc, lines, chance=report.chance), on_train_set
            report.include(train_report, TRAIN_SET)
        self.detector.thresholds.copy_(torch.from_numpy(thresholds))
        if fitting:
            self._chosen_on = self._val_digests
        if self.detector.context.source != "none" and any(photo.tags for photo in val):
            sheets = functools.cache(self._cscm_sheets)
            report.plots["class_maps"] = lambda: sheets()[0]
            report.plots["cscm_weights"] = lambda: sheets()[1]
        return report

    @functools.cached_property
    def _val_digests(self) -> np.ndarray:
        files = ImageFiles(Path(), ((str(photo.path), "") for photo in self.data.photos["val"]))
        return read_digests(files, np.ones(len(files), bool), workers=0)

    def _detect_in_train(self) -> dict[int, Detections]:
        photos, found = self.data.photos["train"], dict[int, Detections]()
        if not self._has_corloc or not any(photo.truth and len(photo.truth.labels) for photo in photos):
            return found
        shown = self.trainer.is_global_zero and self.config["trainer"].get("enable_progress_bar", True)
        options: dict[str, Any] = {"unit": "batch", "delay": 2, "mininterval": 2, "leave": False}
        for batch in tqdm(
            self.data.test_loader("train"), "CorLoc", disable=None if shown else True, **options
        ):
            with self.trainer.precision_plugin.forward_context():
                found |= self.parts.detect(batch.to(self.device), photos)
        return found

    def _gather(self, own: dict[int, Detections], split: str) -> tuple[list[Photo], list[Detections]]:
        """All ranks' photos in the set's order, each once."""
        shares: list[Any] = [own] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(shares, own)
        found = {index: each for share in shares for index, each in share.items()}
        order = sorted(found)
        return [self.data.photos[split][index] for index in order], [found[index] for index in order]

    def _cscm_sheets(self) -> tuple[Image, Image]:
        with self.trainer.precision_plugin.forward_context():
            return visualize.cscm_sheets(
                self.parts, self.data.reader("val"), self.data.collection.class_names, self.device
            )
