"""``fulgurite enroll``: add people to a gallery, or take them out."""

import logging
import os
from pathlib import Path

from fulgurite.data.images.formats import IMAGE_SUFFIXES

from ...config.composition import values_of
from ...config.keys import key_of
from ...config.planning import Plan
from ...data.faces.aligned import NO_FACE
from ...data.sources.files import ImageFiles
from ...data.sources.layouts import TRAIN_FOLDERS, existing_path, find_images, find_splits
from ...data.sources.listing import visible_entries
from ...data.sources.outputs import is_our_output
from ...errors import UserError, quote_some
from ...system.console import console
from ..gallery.model import Model
from ..gallery.names import checked_name
from ..gallery.people import People
from ..spec import FALSE_MATCH_RATE

log = logging.getLogger(__name__)


def enroll(plan: Plan) -> None:
    """The file is written last, so a mistake changes nothing."""
    config, path = plan.config, Path(plan.config["gallery"])
    if config["input"] is None and config["remove"] is None:
        raise UserError("enroll needs input=PATH, with a folder for each person, or remove=NAME.")
    is_new = not os.path.lexists(path) and config["remove"] is None
    if is_new and not plan.checkpoint:
        raise UserError(
            f"There is no gallery at {path} yet. To start one, add checkpoint=MODEL, such as sface."
        )
    with console():
        files = None if config["input"] is None else _find_people(existing_path(config["input"], "input"))
        if is_new:
            people = People.none_yet(model := Model.of_command(plan), path)
        else:
            people = People.read(path)
            if plan.checkpoint:
                people.accept(model := Model.of_command(plan))
        done = [f"Removed {name!r}, with {_faces(people.remove(name))}." for name in _to_remove(plan)]
        if files is not None:
            done.append(_add(people, model, files))
        else:
            done.append("Delete their photos from your input too, or the next enroll adds them again.")
        threshold = people.estimate(FALSE_MATCH_RATE)
        people.write(path)
    count = len(people.index.names)
    done.append(
        f"{path} has {_faces(len(people.index))} of {count:,} {'person' if count == 1 else 'people'}."
    )
    print(*done, sep="\n")
    print(
        people.too_few()
        if threshold is None
        else f"Its threshold is {threshold:.3f}, at a rate of {FALSE_MATCH_RATE}."
    )


def _to_remove(plan: Plan) -> list[str]:
    """Each ``remove=``: of any other key, only the last counts."""
    typed = (values_of([each], [])["remove"] for each in plan.overrides if key_of(each) == "remove")
    return list(dict.fromkeys(checked_name(name) for name in typed if name is not None))


def _find_people(source: Path) -> ImageFiles:
    is_image = source.name.lower().endswith(IMAGE_SUFFIXES) and not source.is_dir()
    files = ImageFiles(source, []) if is_image else find_images(source)
    if source.is_dir() and not files.packed_in:
        named = set(files.class_names)
        if (
            any(name.lower() in TRAIN_FOLDERS for name in named)
            and (part := find_splits(source)[0]) != source
        ):
            raise UserError(f"The folders of {source} are splits, not people. Give one, such as {part}.")
        others = (entry for entry in visible_entries(source) if entry.is_dir() and entry.name not in named)
        if empty := [entry.name for entry in others if not is_our_output(Path(entry))]:
            raise UserError(
                f"In {source}, there is no image of {quote_some(empty)}, so nobody was enrolled.\n"
                "Put photos into each empty folder, or delete it."
            )
    if not len(files) and not (is_image or source.is_dir()):
        raise UserError(f"{source} lists no images. Give it a row for each: people/Ann/1.jpg,Ann")
    if not len(files):
        raise UserError(
            f"{source} has no folder of a person. Put each one's photos in one: people/Ann/1.jpg."
        )
    return files


def _add(people: People, model: Model, files: ImageFiles) -> str:
    """Give the words for what is new."""
    new = people.embed_new(model, files)
    for name, reason in sorted(new.skipped.items()):
        log.warning("Skipping %s: %s.", name, reason)
    people.enroll(new)
    missing = [name for name in files.class_names if checked_name(name) not in people.index.names]
    if len(missing) == len(files.class_names):
        name, reason = min(new.skipped.items())
        cure = "\nTo take the images as they are, add data.align=false." * (reason == NO_FACE)
        raise UserError(f"No image in {files.folder} can be enrolled. The first is {name}: {reason}.{cure}")
    if missing:
        log.warning("Not enrolled, for want of a usable photo: %s.", quote_some(missing, len(missing)))
    if new.never_alone:
        log.warning("%s", new.doubts())
    whose = f", of {quote_some(list(dict.fromkeys(new.names)))}" if new.names else ""
    return f"Enrolled {_faces(len(new.names), 'new ')}{whose}."


def _faces(count: int, which: str = "") -> str:
    return f"{count:,} {which}face{'s' * (count != 1)}"
