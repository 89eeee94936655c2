"""Train the first stage on tags and the student on its boxes, and measure what they find."""

import functools
import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL.Image import Image
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR
from tqdm import tqdm

from ..checkpoints.checkpoint import Checkpoint
from ..errors import UserError
from ..tracking.report import Report
from ..training.image_task import ImageTask
from .batches import Batch
from .builder import Model, Stage
from .data import DetectionData
from .photos import Detections
from .results import visualize
from .results.diagnosis import most_worth_correcting
from .results.review import write_review
from .student.training import ENTRY, SelfTraining, saved_state
from .validation import CHOSEN_ON, Found, Validation, compare_stages

_ATTENDED_PHOTOS, _DRAWN_PHOTOS = 64, 512  # that the foreground is fitted to
_MIN_WARMUP_EPOCH = 250  # steps that the student's warm-up counts as an epoch, however small the set
_NO_STUDENT = "The run ended before its student started, so this detector needs proposals."


class DetectionTask(ImageTask):
    """The checkpoint's weights are ``backbone.*`` and ``detector.*`` for the first stage, and ``student.*``.

    Args:
        evaluated: The stage that ``eval`` measures. None while training, which measures the one it is in.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        model: Model,
        data: DetectionData,
        checkpoint: Checkpoint | None,
        evaluated: Stage | None = None,
    ) -> None:
        super().__init__(config, model.extractor.trunk)
        self.detector, self.parts, self.data, self._evaluated = model.detector, model, data, evaluated
        self.student = model.student and model.student.network
        saved = saved_state(checkpoint.about) if checkpoint else None
        self.teaching = model.student and SelfTraining(
            model.student, config["student"], data.photos["train"], saved
        )
        self.stage = int(bool(saved))
        has_boxes = any(photo.truth and not photo.truth.difficult.all() for photo in data.photos["val"])
        self.monitor, self.headline = f"val/{config['test']['monitor']}", "val/map"
        if not has_boxes:  # tag mAP is always 1 if all photos have the same tags
            differ = len({photo.tags for photo in data.photos["val"]}) > 1
            self.headline = "val/tag_map" if differ else "val/proxy_score"
        if self.monitor in ("val/map", "val/coco_map") and not has_boxes and not evaluated:
            raise UserError(
                f"test.monitor={config['test']['monitor']} needs validation photos with boxes.\n"
                "Leave it out, or give data.val_root with boxes."
            )
        self._validation = Validation(data, checkpoint, config["test"]["eleven_point"])
        self._in_val: dict[int, Detections] = {}
        self._in_train: Found | None = None
        self._validated_step: int | None = None

    @property
    def current_stage(self) -> Stage:
        return self._evaluated or (self.teaching.stage if self.teaching and self.stage else self.parts)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._validation.chosen_on is not None:
            checkpoint["fulgurite"][CHOSEN_ON] = torch.from_numpy(self._validation.chosen_on)
        if self.teaching and self.stage:
            checkpoint["fulgurite"][ENTRY] = self.teaching.state_dict()

    def lr_factors(self) -> dict[torch.nn.Module, float]:
        trunk = self.parts.extractor.trunk
        factors = {trunk: trunk.lr_factor, **self.detector.lr_factors()}
        if self.student:
            factor = self.config["student"]["lr_factor"]
            factors |= {self.student.backbone: factor * trunk.lr_factor, self.student.head: factor}
        return factors

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer:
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

    def build_scheduler(
        self, optimizer: Optimizer, total_steps: int, steps_per_epoch: int, first_step: int
    ) -> LRScheduler:
        """Each stage follows the schedule from its start to its end."""
        schedule = functools.partial(super().build_scheduler, optimizer)
        if not self.teaching:
            return schedule(total_steps, steps_per_epoch, first_step)
        epochs = self.trainer.max_epochs or -1
        start = self.teaching.place(
            epochs if epochs > 0 else total_steps / steps_per_epoch, steps_per_epoch, first_step
        )
        self.data.student_start, later = self.teaching.start, max(steps_per_epoch, _MIN_WARMUP_EPOCH)
        if first_step >= start:
            return schedule(total_steps - start, later, first_step - start)
        stages = [
            schedule(min(start, total_steps), steps_per_epoch, first_step),
            schedule(total_steps - start, later, 0),
        ]
        return SequentialLR(optimizer, stages, [start - first_step])

    def trained_parameters(self) -> list[torch.nn.Parameter]:
        places = {p: place for place, part in enumerate(self.lr_factors()) for p in part.parameters()}
        return sorted(super().trained_parameters(), key=lambda parameter: places.get(parameter, -1))

    def clipped_backbone(self) -> torch.nn.Module:
        return self.student.backbone if self.student and self.stage else self.backbone

    def plot_batch(self, batch: Batch) -> Image | None:
        return None if batch.is_students else visualize.augmented_sheet(self.parts, batch)

    def on_train_start(self) -> None:
        if (learned := self.detector.context.learned) and learned.foreground and self.global_step == 0:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                learned.foreground.fit(self._attended())
                learned.foreground.fit_drawn(self._drawn())

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._in_train, time = None, batch.epoch + batch_idx / self.trainer.num_training_batches
        if self.teaching and batch.is_students and (number := self.teaching.round_due(time)):
            self.eval()
            if number > 1:
                found = self._detect_in("train", self.teaching.stage, "Labelling")
            else:
                found = self._detect_in("train", self.parts, "Labelling", use_tags=True)
                if not self.stage:
                    self._end_first_stage(self.teaching)
                self.parts.extractor.cache.drop_features()
            self.teaching.label(found, number)
            self.train()
        super().on_train_batch_start(batch, batch_idx)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        if self.teaching and batch.is_students:
            rng = np.random.default_rng([self.config["seed"], self.global_rank, batch.epoch, batch_idx])
            return self.teaching.step(batch, rng, self.data.flip)
        trace = self.detector.context.needs_image_gradient
        seen = self.parts.extractor(batch, batch.rounds[0], distort=self.parts.distorts, trace=trace)
        images = list(seen.images.values())
        return self.detector(
            seen.features, seen.regions, batch.tags, images, with_diagnostics=self.is_logging_step()
        )

    def on_validation_epoch_start(self) -> None:
        self._in_val = {}

    def validation_step(self, batch: Batch) -> None:
        self._in_val |= self.current_stage.detect(batch, self.data.photos["val"], compare=True)

    def on_validation_epoch_end(self) -> None:
        self._in_val, self._validated_step = self._gather(self._in_val), self.global_step
        if self.teaching and not self.stage:
            self._restart_early_stopping()
        # A pass over the training photos takes long, so a run makes it at its end only.
        self.log_report(self._evaluate(is_last=self.trainer.state.fn != "fit" or self.is_last_step()))

    def complete_report(self) -> None:
        if self._in_train is None:
            self.report = self._evaluate(is_last=True)

    def on_train_end(self) -> None:
        if self.current_step:
            self.eval()
            self._found_in_train()

    def write_review(self, folder: Path) -> list[str]:
        """Write the photos that are most worth correcting, and say where."""
        photos, found = self._validation.in_order(self._in_train or {}, "train")
        if not (chosen := most_worth_correcting(photos, found, self.current_stage.thresholds.cpu().numpy())):
            return []
        among = [*self.data.photos["train"], *self.data.photos["val"]]
        path = write_review(folder / "review", chosen, self.data.collection.class_names, among)
        return [f"The {len(chosen)} photos most worth correcting, for Label Studio or CVAT: {path}"]

    def _evaluate(self, *, is_last: bool) -> Report:
        stage, in_train = self.current_stage, self._found_in_train() if is_last else {}
        report = self._validation.report(
            stage, self._in_val, in_train, fitting=not self._evaluated, is_last=is_last
        )
        if self.teaching and not self._evaluated and report.is_finite:
            if self.stage:
                compare_stages(report, self.teaching.first_stage)
            elif is_last:
                report.lines.append(_NO_STUDENT)
        has_maps = self.detector.context.source != "none" and self.data.has_proposals
        if has_maps and report.is_finite and any(photo.tags for photo in self.data.photos["val"]):
            sheets = functools.cache(self._cscm_sheets)
            report.plots["class_maps"] = lambda: sheets()[0]
            report.plots["cscm_weights"] = lambda: sheets()[1]
        return report

    def _end_first_stage(self, teaching: SelfTraining) -> None:
        """Give it thresholds for its last weights, free what its training took, and start the student."""
        if self.trainer.enable_validation:
            if self._validated_step != self.global_step:
                self._in_val = self._detect_in(
                    "val", self.parts, "Validating", self.trainer.limit_val_batches
                )
                self.report = self._evaluate(is_last=False)
            teaching.first_stage = dict(self.report.metrics)
        for parameter in [*self.backbone.parameters(), *self.detector.parameters()]:
            parameter.grad = None
            self.trainer.optimizers[0].state.pop(parameter, None)
        teaching.stage.network.backbone.load_state_dict(self.backbone.state_dict())
        self._restart_early_stopping()
        self.stage = 1

    def _restart_early_stopping(self) -> None:
        """Only the student's metrics can end a run that has one."""
        for stopper in self.trainer.early_stopping_callbacks:
            stopper.wait_count = 0
            stopper.best_score = torch.tensor(math.inf if stopper.mode == "min" else -math.inf)

    def _found_in_train(self) -> Found:
        if self._in_train is None:
            stage, limit = self.current_stage, 1.0 if self._evaluated else self.trainer.limit_train_batches
            self._in_train = self._detect_in("train", stage, "Training photos", limit, compare=True)
        return self._in_train

    def _detect_in(
        self, split: str, stage: Stage, label: str, limit: float = 1.0, **how: bool
    ) -> dict[int, Detections]:
        """What all ranks find in the split. ``how`` is for the stage's ``detect``."""
        found, loader = dict[int, Detections](), self.data.test_loader(split, stage, limit)
        shown = self.trainer.is_global_zero and self.config["trainer"].get("enable_progress_bar", True)
        options: dict[str, Any] = {"unit": "batch", "delay": 2, "mininterval": 2, "leave": False}
        for batch in tqdm(loader, label, disable=None if shown else True, **options):
            with self.trainer.precision_plugin.forward_context():
                found |= stage.detect(batch.to(self.device), self.data.photos[split], **how)
        return self._gather(found)

    def _gather(self, own: dict[int, Detections]) -> dict[int, Detections]:
        shares: list[Any] = [own] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(shares, own)
        return {index: each for share in shares for index, each in share.items()}

    def _attended(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The features and attention of evenly spaced tagged photos, the same on every rank."""
        for batch in self.data.sample("train", _ATTENDED_PHOTOS):
            if not batch.failures:
                extractor = self.parts.extractor
                images, _ = extractor.prepare(batch.to(self.device), batch.rounds[0], False, skip=set())
                features, attention = extractor.trunk.with_attention(images[0])
                yield features[0], attention[0]

    def _drawn(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The features of photos with drawn boxes, those boxes and their labels."""
        for batch in self.data.sample("train", _DRAWN_PHOTOS, drawn=True):
            (features,), _, regions = self.parts.extractor(batch.to(self.device), batch.rounds[0])
            if regions.drawn is not None and not batch.failures:
                yield features, regions.boxes[0, : regions.drawn.shape[1]], regions.drawn[0]

    def _cscm_sheets(self) -> tuple[Image, Image]:
        with self.trainer.precision_plugin.forward_context():
            return visualize.cscm_sheets(self.parts, self.data, self.device)
