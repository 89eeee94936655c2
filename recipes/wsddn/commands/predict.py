"""``fulgurite predict``: detect objects in new photos, and write and draw their boxes."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ...config.planning import Plan
from ...data.images.decode import UnreadableImageError
from ...data.loading.parallel import count_workers, map_images
from ...errors import UserError
from ...inference.network import one_device_trainer
from ...inference.results import Draft, incremental_results
from ...system.output_folder import new_file
from ...system.spreadsheet import csv_rows
from ..annotations.inputs import read_input
from ..batches import PhotoReader
from ..builder import answering_stage, build_model
from ..photos import Detections, Photo
from ..proposals.source import proposals_in_chunks
from ..results.drawing import draw_boxes, scale_boxes, thumbnail
from ..results.formats.common import DESCRIPTION
from ..results.labelled_sets import FORMATS, LabelledSets
from ..results.thresholds import above_thresholds, without_nested
from ..results.writers import COLUMNS, CocoWriter, image_ids, shortest_floats, table_rows

log = logging.getLogger(__name__)

DETECTIONS, TABLE, DRAWN, COCO_SET = "detections.json", "detections.csv", "drawn", "coco/annotations.json"
_DRAWN_SIDE = 1280
_CHUNK = 512  # photos whose proposals and boxes are in memory together

Result = tuple[Photo, Detections]


class Predictor:
    """A checkpoint's detector, on the one device that the ``trainer`` settings choose."""

    def __init__(self, plan: Plan) -> None:
        assert plan.checkpoint
        self._data = plan.config["data"]
        trainer = one_device_trainer(plan.config["trainer"])
        self._device, self._autocast = trainer.strategy.root_device, trainer.precision_plugin.forward_context
        self.class_names = plan.checkpoint.class_names
        model = build_model(plan, len(self.class_names), trainer.precision)
        plan.checkpoint.load_into(modules := model.modules())
        self.stage = answering_stage(plan, model)
        self.thresholds: np.ndarray = self.stage.thresholds.numpy().copy()
        self.category_ids: list[int] = model.detector.category_ids.tolist()
        modules.eval().to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def detect(
        self, photos: Sequence[Photo], proposals: list[np.ndarray]
    ) -> Iterator[tuple[int, Detections]]:
        """Give each readable photo's index and detections, in no particular order."""
        workers, pin = count_workers(self._data["num_workers"]), self._device.type == "cuda"
        reader = PhotoReader(photos, proposals, len(self.class_names), workers=workers, pin=pin)
        for batch in reader.read(self.stage.requests(photos, self._data["batch_size"])):
            for path, reason in batch.failures.items():
                log.warning("Skipping %s: %s.", path, reason)
            with self._autocast():
                found = self.stage.detect(batch.to(self._device), photos)
            yield from found.items()


def predict(plan: Plan) -> None:
    """Detect, write and draw a chunk of photos at a time. Mistakes are refused before the slow steps."""
    config, data = plan.config, plan.config["data"]
    threshold, draw, workers = config["threshold"], config["draw"], count_workers(data["num_workers"])
    outputs = (DRAWN, *(name for name in _formats(plan) if name in FORMATS), COCO_SET, TABLE, DETECTIONS)
    with incremental_results(plan, outputs) as draft, ExitStack() as stack:
        predictor = Predictor(plan)
        names, thresholds = predictor.class_names, predictor.thresholds
        if threshold is not None:
            thresholds[:] = threshold
        tags = config["tags"] and Path(config["tags"])
        photos = read_input(
            Path(config["input"]), tags=tags, class_names=names, negative_tags=data["negative_tags"]
        )
        files = _Writers(plan, draft, stack, predictor, photos)
        drawing = functools.partial(_draw, draft.folder / DRAWN, names)
        undrawn = len(photos) if draw is None else draw
        bar = stack.enter_context(
            tqdm(total=len(photos), desc="Detecting", unit="photo", delay=1, leave=False)
        )
        waiting = iter(photos)
        for proposals in proposals_in_chunks(photos, _CHUNK, config):
            chunk, found = list(itertools.islice(waiting, len(proposals))), {}
            try:
                for index, detections in predictor.detect(chunk, proposals):
                    found[index] = above_thresholds(detections, thresholds)
                    bar.update()
            finally:  # a chunk that is cut short is written too
                exported = [files.add(chunk[index], found[index]) for index in sorted(found)]
            files.sets.add(list(filter(None, exported)), workers)
            shown = list(filter(None, exported))[:undrawn]
            undrawn -= len(shown)
            for failure in filter(None, map_images(drawing, shown, workers, "Drawing")):
                log.warning("%s", failure)
        if not draft.images:
            raise UserError(f"No image in {config['input']} can be read. Replace them.")
        files.print_summary()


def _formats(plan: Plan) -> list[str]:
    """Of the model-labelled sets to write."""
    asked = plan.config["format"] or (plan.config["tags"] and "all")
    return [name for name in ("coco", *FORMATS) if asked in (name, "all")]


class _Writers:
    """The JSON and CSV files, which ``stack`` closes, and the ``sets`` that hold copies of the photos."""

    def __init__(
        self, plan: Plan, draft: Draft, stack: ExitStack, predictor: Predictor, photos: Sequence[Photo]
    ) -> None:
        source, names, ids = Path(plan.config["input"]), predictor.class_names, image_ids(photos)

        def info(description: str) -> dict[str, Any]:
            return {
                "description": description,
                "model_labelled": True,
                "image_folder": str(source if source.is_dir() else source.parent),
                "coordinates": "Pixels of each photo once it is turned upright as its EXIF tag says.",
                "checkpoint": str(plan.checkpoint and plan.checkpoint.path),
                "thresholds": dict(zip(names, shortest_floats(predictor.thresholds), strict=True)),
            }

        def coco(name: str, description: str) -> CocoWriter:
            return stack.enter_context(
                CocoWriter(draft.folder / name, ids, names, predictor.category_ids, info(description))
            )

        self._draft, self._predictor, self._empty, self._lacking = draft, predictor, 0, list[Photo]()
        self._table = stack.enter_context((draft.folder / TABLE).open("xb"))
        self._table.write(csv_rows([COLUMNS]))
        self._detections = coco(
            DETECTIONS, "Boxes found by a detector that Fulgurite trained from image tags."
        )
        self._has_tags, self._formats, self._boxes = bool(plan.config["tags"]), _formats(plan), 0
        self._coco = coco(COCO_SET, DESCRIPTION) if "coco" in self._formats else None
        with_images = [name for name in self._formats if name in FORMATS]
        self.sets = LabelledSets(draft.folder, with_images, photos, names, info(DESCRIPTION))

    def add(self, photo: Photo, found: Detections) -> Result | None:
        """Write a photo's boxes, and give those to draw and to train on: with tags, only some.

        A set leaves out a photo if a tag has no box, since its object would be taught as background.
        """
        self._table.write(csv_rows(table_rows(photo, found, self._predictor.class_names)))
        self._table.flush()
        self._detections.add(photo, found)
        self._draft.images += 1
        self._empty += not len(found.boxes)
        if self._has_tags:
            found = without_nested(above_thresholds(found, self._predictor.thresholds, photo.tags))
            if set(photo.tags) != set(found.labels.tolist()):
                self._lacking.append(photo)
                return None
        if self._coco:
            self._coco.add(photo, found)
        self._boxes += len(found.boxes)
        return photo, found

    def print_summary(self) -> None:
        if self._lacking:
            log.warning(
                "The model-labelled set leaves out %d tagged photos that have no proposals, such as %s.",
                *(len(self._lacking), self._lacking[0].name),
            )
        photos, boxes, _ = self._detections.written
        tqdm.write(f"{boxes:,} boxes in {photos:,} photos; nothing was found in {self._empty:,}.")
        if self._formats:
            photos, folders = photos - len(self._lacking), ", ".join(f"{name}/" for name in self._formats)
            tqdm.write(f"{self._boxes:,} model-labelled boxes in {photos:,} photos: {folders}")
        else:
            tqdm.write("For a set to train on, add format=yolo, voc or coco.")


def _draw(folder: Path, class_names: Sequence[str], result: Result) -> str | None:
    """Save a reduced JPEG at the photo's own path below ``folder``, or say why that failed."""
    photo, found = result
    name = PurePosixPath(photo.name)
    stem = name.stem if name.suffix == ".jpg" else name.name  # a.jpg may lie beside a.png
    try:
        image = thumbnail(photo, _DRAWN_SIDE)
        draw_boxes(image, scale_boxes(image, photo, class_names, found.boxes, found.labels, found.scores))
        with new_file(folder / name.parent / f"{stem}.jpg") as file:
            image.save(file, format="jpeg", quality=90)
    except (UnreadableImageError, UserError, OSError) as error:
        return f"{photo.path} was not drawn: {error}"
    return None
