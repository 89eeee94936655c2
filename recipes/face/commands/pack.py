"""``fulgurite pack``: the face recipe's data as RecordIO and a verification ``.bin``."""

import itertools
import json
import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...config.planning import Plan
from ...data.faces.aligned import NO_FACE
from ...data.images.sizes import ImageSizes
from ...data.loading.parallel import count_workers, map_images
from ...data.sources.files import ImageFiles
from ...data.sources.label_list import are_of_one_list, file_and_split
from ...data.sources.landmarks import Landmarks
from ...data.sources.layouts import existing_path, find_images, find_parts, require_classes, training_images
from ...data.sources.recordio import FILES, write_records
from ...data.splits.digests import Originals, originals_file
from ...data.splits.overlap import HashedImages, Overlap
from ...data.splits.trained_on import TrainedOn
from ...errors import UserError
from ...inference.inputs import alignment_of
from ...inference.results import staged_results
from ...system.console import console
from ..metrics import FOLDS
from ..photos import Photos, lazy_model
from ..validation.bins import write_bin
from ..validation.own_pairs import images_of_list
from ..validation.pair_list import pair_list_for, read_pairs
from ..verification import Pair, Verification
from .encoding import Encoder

log = logging.getLogger(__name__)

IDENTITIES = "identities.json"
VERSION = 1


@dataclass(frozen=True)
class _Part:
    """Images to pack, from the folder or list ``source``, with their landmarks ``[N, 5, 2]`` if any.

    ``left_out`` has the photos that gave no face, with the reasons.
    """

    source: Path
    files: ImageFiles
    pairs: list[Pair] | None = None
    points: np.ndarray | None = None
    left_out: dict[str, str] = field(default_factory=dict)


def pack(plan: Plan) -> None:
    """Write all of the files or none, and print their folder last."""
    config = plan.config
    sizes, workers = ImageSizes.of(config), count_workers(config["data"]["num_workers"])
    encoder = Encoder(sizes.decoded, sizes.fit, config["quality"], workers)
    with console():
        training, validation = _find_parts(config["data"])
        if training and validation:
            training = _without_people_of(validation, training, workers)
        if config["landmarks"] is not None:
            table = existing_path(config["landmarks"], "landmarks")
            training, validation = _with_landmarks((training, validation), table)
        else:
            embed = lazy_model(plan) if plan.checkpoint else None
            photos = Photos(alignment_of(plan), lambda: workers, embed, max_warnings=math.inf)
            if training:
                photos.judge_root(training.files, training=True)
            training, validation = (part and _with_faces(part, photos) for part in (training, validation))
        bin_name = f"{_stem(validation.source)}.bin" if validation else ""
        names = ([bin_name] if validation else []) + ([IDENTITIES, *reversed(FILES)] if training else [])
        names[:0] = [originals_file(Path(name)).name for name in names if name in (bin_name, FILES[0])]
        lines = []
        with staged_results(plan, names) as draft:
            if validation:  # first: it is quick, and one bad image can fail it
                lines.append(_pack_pairs(validation, encoder, draft.folder / bin_name))
            if training:
                lines.append(_pack_identities(training, encoder, draft.folder))
    print(*lines, draft.folder.parent, sep="\n")


def _find_parts(data: Mapping[str, Any]) -> tuple[_Part | None, _Part | None]:
    """The training images and the validation images, found as training finds them."""
    root, val_root, pair_list = (
        None if data[key] is None else existing_path(data[key], f"data.{key}")
        for key in ("root", "val_root", "pairs")
    )
    train, val = find_parts(root, val_root)
    pair_list = pair_list or pair_list_for(val, root)
    validation = None
    if pair_list:
        pairs = read_pairs(pair_list, [val or train, pair_list, root])
        validation = _Part(pair_list, images_of_list(pairs, None)[0], pairs)
    elif val:
        validation = _Part(val, require_classes(find_images(val), val))
    return _Part(train, training_images(train, val)) if train else None, validation


def _without_people_of(validation: _Part, training: _Part, workers: int) -> _Part:
    """Drop the validation identities from the training images.

    Once packed, only an image on both sides could still tell that a person is trained on.
    """
    overlap, val = Overlap(TrainedOn(), workers), HashedImages.read(validation.files, workers)
    overlap.train = HashedImages.read(training.files, workers)
    overlap.numbers_agree = are_of_one_list(training.source, validation.source)
    trained = overlap.separate(val, validation.source, by_identity=True, is_published=True).train_set
    known_by_image = val.identities_of(val.are_among(overlap.train.all_digests))
    if trained.any() and 2 * known_by_image.sum() <= len(trained):
        raise UserError(
            f"Most identities of {validation.source} are named like training ones, as no .bin could tell.\n"
            f"Rename them if they are other people, or pack data.root={training.source} alone."
        )
    return replace(training, files=overlap.train.files)


def _stem(source: Path) -> str:
    return source.name if source.is_dir() else file_and_split(source)[1] or source.stem


def _with_landmarks(parts: tuple[_Part | None, ...], table: Path) -> list[_Part | None]:
    """Add each image's landmarks, all at once so that a line that fits both parts is noticed."""
    sets = [part.files for part in parts if part]
    paths = (files.path(index) for files in sets for index in range(len(files)))
    points = Landmarks(table).require(paths, spare=sum(map(len, sets)) // 2)
    shares = iter(np.split(points, [len(sets[0])]))
    return [part and replace(part, points=next(shares)) for part in parts]


def _with_faces(part: _Part, photos: Photos) -> _Part:
    if not photos.are_in(part.files):
        return part
    aligned = photos.align(part.files)
    for name, reason in aligned.unreadable.items():
        log.warning("Cannot use %s: %s.", part.files.folder / name, reason)
    _refuse_if_most(part, aligned.unreadable, len(part.files))
    return replace(
        part, files=aligned, left_out=dict.fromkeys(aligned.faceless, NO_FACE) | aligned.unreadable
    )


def _readable(
    part: _Part, encoder: Encoder, indices: np.ndarray, skipped: dict[str, str]
) -> Iterator[tuple[int, bytes]]:
    """Each index with its bytes. The others are logged, and go into ``skipped`` with their reasons."""
    encode, label = partial(encoder.encode, part.files, part.points), f"Packing {part.source.name}"
    images = map_images(encode, indices, encoder.workers, label)  # type: ignore[arg-type]
    for index, image in zip(map(int, indices), images, strict=True):
        if isinstance(image, bytes):
            yield index, image
            continue
        skipped[part.files.name(index)] = str(image)
        log.warning("Cannot use %s: %s.", part.files.path(index), image)
        _refuse_if_most(part, skipped, len(indices))


def _refuse_if_most(part: _Part, skipped: Mapping[str, str], images: int) -> None:
    if part.pairs is None and 2 * len(skipped) > images:
        raise UserError(
            f"Most images of {part.source} cannot be used, such as\n{_examples(skipped)}Mend or remove them."
        )


def _examples(skipped: Mapping[str, str]) -> str:
    return "".join(f"  {name}: {why}\n" for name, why in itertools.islice(skipped.items(), 3))


def _pack_identities(part: _Part, encoder: Encoder, folder: Path) -> str:
    files = part.files
    labels: dict[int, int] = {}  # numbered as they come, so that one without a readable image leaves no gap
    skipped: dict[str, str] = {}
    images = _readable(part, encoder, np.argsort(files.labels, kind="stable"), skipped)
    originals = Originals(files)
    labelled = (
        (labels.setdefault(int(files.labels[i]), len(labels)), originals.add(i, image)) for i, image in images
    )
    count = write_records(folder, labelled, encoder.size)
    originals.save(folder / FILES[0])
    skipped |= part.left_out
    names = [files.class_names[label] for label in labels]
    description = {"version": VERSION, "identities": names, "skipped": skipped}
    (folder / IDENTITIES).write_text(json.dumps(description, indent=1), encoding="ascii")
    left_out = f" Left out, and listed in {IDENTITIES}: {len(skipped):,}." if skipped else ""
    return f"{FILES[0]}: {count:,} images of {len(names):,} identities.{left_out}"


def _pack_pairs(part: _Part, encoder: Encoder, path: Path) -> str:
    usable = list(range(len(part.files)))
    if part.pairs is None:  # pairs are drawn among the readable images, and only theirs are then kept
        usable = [index for index, _ in _readable(part, encoder, np.array(usable), {})]
    else:
        _refuse_gaps(part, part.left_out)
    chosen = Verification.of_files(part.files, usable, part.pairs, labelled=False)
    chosen.require_both_outcomes(part.source)
    order = _in_contiguous_folds(same := chosen.same.numpy())
    indices = np.array(usable)[chosen.pairs.numpy()[order]].ravel()
    skipped: dict[str, str] = {}
    images = dict(_readable(part, encoder, np.unique(indices), skipped))
    _refuse_gaps(part, skipped)
    write_bin(path, [images[index] for index in indices], same[order].tolist())
    originals = Originals(part.files)
    for index, image in images.items():
        originals.add(index, image)
    originals.save(path)
    return f"{path.name}: {same.sum():,} same and {(~same).sum():,} different pairs."


def _refuse_gaps(part: _Part, skipped: Mapping[str, str]) -> None:
    if skipped:
        raise UserError(
            f"{len(skipped):,} of the images in {part.source} cannot be used:\n{_examples(skipped)}"
            "Without their pairs the folds would shift. Mend them, or take those pairs off the list."
        )


def _in_contiguous_folds(same: np.ndarray) -> np.ndarray:
    """The order of the pairs in a ``.bin``, whose readers cut it into ten runs.

    ``VerificationAccuracy`` deals a list that is sorted by outcome out in turn. Its folds become those runs.
    """
    order = np.arange(len(same))
    if (same[1:] != same[:-1]).sum() != 1:
        return order
    log.info("The pairs are sorted by outcome, so they are dealt out to the %d folds in turn.", FOLDS)
    return np.argsort(order % FOLDS, kind="stable")
