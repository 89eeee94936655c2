"""``fulgurite identify``: name every face in every photo, in a table and in pictures."""

import io
import logging
import zlib
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fulgurite.data.images.decode import UnreadableImageError, decode_upright, upright_size

from ...config.planning import Plan
from ...data.faces.aligned import NO_FACE
from ...data.loading.parallel import map_images
from ...data.sources.files import ImageFiles
from ...data.sources.layouts import existing_path
from ...errors import UserError
from ...inference.arguments import typed_keys
from ...inference.inputs import UNREADABLE, find_inputs
from ...inference.results import incremental_results, write_description
from ...system.output_folder import new_file
from ...system.spreadsheet import csv_rows, to_csv
from ...tracking.boxes import draw_boxes
from ...tracking.overlays import Box
from ..gallery.model import Model
from ..gallery.names import UNKNOWN
from ..gallery.people import People

log = logging.getLogger(__name__)

FACES, DRAWN, DESCRIPTION = "faces.csv", "drawn", "identify.json"
_COLUMNS = ("file", "name", "score", "x1", "y1", "x2", "y2")
_DRAWN_SIDE, _MIN_DRAWN_SIDE = 1920, 320


def identify(plan: Plan) -> None:
    """Mistakes are refused before any photo is read."""
    config = plan.config
    with incremental_results(plan, (DRAWN, UNREADABLE, FACES, DESCRIPTION)) as draft:
        people = People.read(Path(config["gallery"]))
        people.require_somebody()
        people.accept(model := Model.of_command(plan))
        threshold, rate = _threshold(plan, people)
        files = find_inputs(existing_path(config["input"], "input"))
        if (kind := model.kind_of(files, people.header.kind)) == people.header.kind == "other":
            log.info("Each image is taken whole, as those enrolled were. data.align=true finds its faces.")
        shown: list[tuple[int, dict[str, Any]]] = []
        skipped, faces, named = [], 0, 0
        with (draft.folder / FACES).open("wb") as table:
            table.write(csv_rows([_COLUMNS]))
            for index, found in enumerate(people.identify(model, files, kind, threshold)):
                if isinstance(found, UnreadableImageError) or not found["names"]:
                    skipped.append((files.name(index), NO_FACE if isinstance(found, dict) else str(found)))
                    continue
                rows = zip(found["names"], found["scores"].tolist(), found["boxes"].tolist(), strict=True)
                table.write(csv_rows(_row(files.name(index), *row) for row in rows))
                faces += len(found["names"])
                named += len(found["names"]) - found["names"].count(UNKNOWN)
                draft.images += 1
                if config["draw"] is None or len(shown) < config["draw"]:
                    shown.append((index, found))
        _report_skipped(files, skipped, draft.folder)
        drawing = partial(_draw, files, draft.folder / DRAWN)
        for failure in filter(None, map_images(drawing, shown, model.workers, "Drawing")):
            log.warning("A photo was not drawn: %s", failure)
        about = {"gallery": config["gallery"], "image_folder": str(files.folder), "images": len(files)}
        counts = {"threshold": threshold, "false_match_rate": rate, "faces": faces, "named": named}
        write_description(draft.folder / DESCRIPTION, plan, about | counts)
        print(f"{named:,} named and {faces - named:,} unknown, at a threshold of {threshold:.3f}.")


def _threshold(plan: Plan, people: People) -> tuple[float, float | None]:
    """The threshold, and the rate that it was estimated for, if it was."""
    if plan.config["threshold"] is not None:
        if typed_keys(plan, "false_match_rate"):
            raise UserError("With threshold=, false_match_rate would be ignored. Leave one of them out.")
        return plan.config["threshold"], None
    threshold = people.threshold(rate := plan.config["false_match_rate"])
    if people.header.tail is None:
        log.warning("%s", people.too_few())
    return threshold, rate if people.header.tail else None


def _row(file: str, name: str, score: float, box: list[float]) -> tuple[str | float, ...]:
    return file, name, round(score, 6), *(round(corner, 1) for corner in box)


def _report_skipped(files: ImageFiles, skipped: list[tuple[str, str]], folder: Path) -> None:
    if sum(reason != NO_FACE for _, reason in skipped) == len(files):
        raise UserError(f"No image in {files.folder} can be read. The first is {': '.join(skipped[0])}.")
    if skipped:
        (folder / UNREADABLE).write_bytes(to_csv(("file", "reason"), skipped))
        words = "%d of %d images gave no face, such as %s: %s. %s lists them."
        log.warning(words, len(skipped), len(files), *skipped[0], UNREADABLE)


def _draw(files: ImageFiles, folder: Path, photo: tuple[int, dict[str, Any]]) -> None:
    """A small image is enlarged, to have room for a name."""
    index, found = photo
    size = np.array(upright_size(file := io.BytesIO(files.encoded(index))))
    scale = np.clip(size.max(), _MIN_DRAWN_SIDE, _DRAWN_SIDE) / size.max()
    height, width = (size * scale).round().clip(min=1).astype(int).tolist()
    image = decode_upright(file, (height, width)).resize((width, height))
    faces = zip(found["boxes"] * scale, found["names"], found["scores"].tolist(), strict=True)
    draw_boxes(image, [Box(box, zlib.crc32(ascii(name).encode()), name, score) for box, name, score in faces])
    name = PurePosixPath(files.name(index))
    stem = name.stem if name.suffix == ".jpg" else name.name  # a.jpg may lie beside a.png
    with new_file(folder / name.parent / f"{stem}.jpg") as drawn:
        image.save(drawn, format="jpeg", quality=90)
