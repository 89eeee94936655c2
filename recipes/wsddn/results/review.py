"""Write the photos most worth correcting, with the model's boxes, for Label Studio and CVAT."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fulgurite.data.images.decode import UnreadableImageError

from ...data.sources.outputs import MODEL_LABELLED
from ...system.hub import sha256_of
from ...system.output_folder import numbered, report_full_disk
from ..photos import Detections, Photo
from .formats import cvat, label_studio
from .formats.common import DESCRIPTION, boxes_of, plain_text, to_json
from .formats.images import copy_image, copy_names

log = logging.getLogger(__name__)

VERSION = 1
_IMAGES = "images"
_LEFT_BY_BROWSING = (".DS_Store", "Thumbs.db", "desktop.ini")


def write_review(
    folder: Path,
    chosen: Sequence[tuple[Photo, Detections]],
    class_names: Sequence[str],
    among: Sequence[Photo] = (),
) -> Path:
    """Write the folder whole or not at all, and give its path.

    It replaces an earlier one of ours. One that the user has changed stays as it is, since ``data.boxes`` may
    name a file in it, and ours gets a number.

    Args:
        chosen: Best first, with the boxes to show.
        among: All training photos. A copy keeps its bare name only if none of the others has that too.
    """
    draft, old = (folder.with_name(f".{folder.name}.{stage}") for stage in ("partial", "replaced"))
    try:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        with report_full_disk(folder):
            _fill(draft, chosen, list(map(plain_text, class_names)), among)
        path = next(path for path in numbered(folder) if not os.path.lexists(path) or _is_untouched(path))
        with suppress(FileNotFoundError):
            path.rename(old)
        draft.rename(path)
    finally:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
    if path != folder:
        log.warning("%s has changes of yours, so the new photos to correct are in %s.", folder, path)
    return path


def _fill(
    folder: Path,
    chosen: Sequence[tuple[Photo, Detections]],
    class_names: Sequence[str],
    among: Sequence[Photo],
) -> None:
    (folder / _IMAGES).mkdir(parents=True)
    paths = {photo.path for photo, _ in chosen}
    names = copy_names([photo for photo, _ in chosen] + [photo for photo in among if photo.path not in paths])
    images = {}
    for photo, found in chosen:
        try:
            copy_image(photo, [folder / _IMAGES / names[photo]])
            images[str(names[photo])] = photo, list(boxes_of(photo, found))
        except UnreadableImageError as error:  # gone since it was scored, which is no reason to end a run
            log.warning("%s is left out of the photos to correct: %s.", photo.path, error)
    (folder / "label-studio-tasks.json").write_bytes(label_studio.tasks(images, class_names, _IMAGES))
    (folder / "label-studio-config.xml").write_bytes(label_studio.labelling_config(class_names))
    (folder / "cvat-boxes.xml").write_bytes(cvat.annotations(images, class_names))
    (folder / "cvat-labels.json").write_bytes(cvat.labels(class_names))
    (folder / MODEL_LABELLED).write_bytes(_manifest(folder))


def _manifest(folder: Path) -> bytes:
    """Says what the folder is, with a digest of each file by which any change shows."""
    digests = {}
    for path in sorted(set(folder.rglob("*")) - {folder / MODEL_LABELLED, folder / _IMAGES}):
        if path.name not in _LEFT_BY_BROWSING:
            digests[path.relative_to(folder).as_posix()] = sha256_of(path) if path.is_file() else None
    return to_json(
        {"version": VERSION, "description": DESCRIPTION, "model_labelled": True, "sha256": digests}
    )


def _is_untouched(folder: Path) -> bool:
    with suppress(OSError):
        if not folder.is_symlink():
            return not any(folder.iterdir()) or (folder / MODEL_LABELLED).read_bytes() == _manifest(folder)
    return False
