"""``fulgurite predict``: detect objects in new photos, and write and draw their boxes."""

import functools
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from tqdm import tqdm

from fulgurite.data.images.decode import UnreadableImageError

from ...config.planning import Plan
from ...data.loading.parallel import count_workers, map_images
from ...errors import UserError
from ...inference.network import one_device_trainer
from ...inference.results import Draft, incremental_results
from ...system.output_folder import new_file
from ...system.spreadsheet import csv_rows
from ...tracking.boxes import draw_boxes
from ..annotations.inputs import read_input
from ..builder import STAGE_WORDS
from ..photos import Detections, Photo
from ..predictor import Predictor
from ..proposals.source import proposals_in_chunks
from ..results.drawing import scale_boxes, thumbnail
from ..results.formats.common import DESCRIPTION
from ..results.labelled_sets import FORMATS, LabelledSets
from ..results.thresholds import NESTED, above_thresholds, without_nested
from ..results.writers import COLUMNS, CocoWriter, image_ids, shortest_floats, table_rows

log = logging.getLogger(__name__)

DETECTIONS, TABLE, DRAWN, COCO_SET = "detections.json", "detections.csv", "drawn", "coco/annotations.json"
_DRAWN_SIDE = 1280
_CHUNK = 512  # photos whose proposals and boxes are in memory together
# The student answers in the photos' order, so its are written so many at a time, or a hundredth of those that
# are done: the sets' lists are written anew each time.
_STUDENTS_PART = 16
_NESTED = {"first": 0.5, "student": NESTED}  # only the first stage boxes many parts and groups

Result = tuple[Photo, Detections]


def predict(plan: Plan) -> None:
    """Detect, write and draw a chunk of photos at a time. Mistakes are refused before the slow steps."""
    config, data = plan.config, plan.config["data"]
    draw, workers = config["draw"], count_workers(data["num_workers"])
    outputs = (DRAWN, *(name for name in _formats(plan) if name in FORMATS), COCO_SET, TABLE, DETECTIONS)
    with incremental_results(plan, outputs) as draft, ExitStack() as stack:
        trainer = one_device_trainer(config["trainer"])
        predictor = Predictor(plan, trainer.strategy.root_device, trainer.precision)
        names, thresholds = predictor.class_names, predictor.thresholds
        tags = config["tags"] and Path(config["tags"])
        photos = read_input(
            Path(config["input"]), tags=tags, class_names=names, negative_tags=data["negative_tags"]
        )
        log.info("Detecting with %s.", STAGE_WORDS[predictor.stage_name])
        files = _Writers(plan, draft, stack, predictor, photos)
        drawing = functools.partial(_draw, draft.folder / DRAWN, names)
        undrawn = len(photos) if draw is None else draw
        bar = stack.enter_context(
            tqdm(total=len(photos), desc="Detecting", unit="photo", delay=1, leave=False)
        )
        for chunk, proposals in _chunks(photos, predictor, config):
            answers, shown = iter(predictor.detect(chunk, proposals)), list[Result]()
            part = max(_STUDENTS_PART, draft.images // 100) if proposals is None else len(chunk)
            for _ in range(0, len(chunk), part):
                found = {}
                try:
                    for index, detections in itertools.islice(answers, part):
                        found[index] = above_thresholds(detections, thresholds)
                        bar.update()
                finally:  # a part that is cut short is written too
                    exported = [each for i in sorted(found) if (each := files.add(chunk[i], found[i]))]
                files.sets.add(exported, workers)
                shown += exported[: undrawn - len(shown)]
            undrawn -= len(shown)
            for failure in filter(None, map_images(drawing, shown, workers, "Drawing")):
                log.warning("%s", failure)
        if not draft.images:
            raise UserError(f"No image in {config['input']} can be read. Replace them.")
        files.print_summary()


def _chunks(
    photos: Sequence[Photo], predictor: Predictor, config: Mapping[str, Any]
) -> Iterator[tuple[Sequence[Photo], list[np.ndarray] | None]]:
    """Some of the photos at a time, with their proposals if the stage takes any."""
    if predictor.stage_name == "student":
        yield from ((photos[start : start + _CHUNK], None) for start in range(0, len(photos), _CHUNK))
        return
    waiting = iter(photos)
    for proposals in proposals_in_chunks(photos, _CHUNK, config, device=predictor.device):
        yield list(itertools.islice(waiting, len(proposals))), proposals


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
                "stage": predictor.stage_name,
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
            found = above_thresholds(found, self._predictor.thresholds, photo.tags)
            found = without_nested(found, _NESTED[self._predictor.stage_name])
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
