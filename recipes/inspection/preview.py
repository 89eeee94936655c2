"""``fulgurite preview``: what a recipe's augmentation does to a few images. No model, trainer or logger."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fulgurite import Augment
from fulgurite.data import EncodedImages
from fulgurite.data.images.decode import UnreadableImageError
from fulgurite.ops.augment.policy import OPS

from ..config.planning import Plan
from ..data.images.resized import decode_image
from ..data.images.sizes import ImageSizes
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import existing_path, find_images, find_parts, find_rec
from ..data.sources.sampling import sample_images
from ..errors import UserError
from ..settings import Fit
from ..system.console import console
from ..system.output_folder import new_file, new_folder
from ..tracking.plots import captioned_sheet, to_pixels
from ..training.components import build_augment
from ..training.datasets import build_datasets

log = logging.getLogger(__name__)

_IMAGES, _DRAWS = 8, 6
_MAX_TRIED = 4 * _IMAGES
ORIGINAL_SIZE = (256, 256)

Example = tuple[str, str, np.ndarray, np.ndarray]  # a path, a name, the whole image, and the decoded one
Source = tuple[str, str, Callable[[tuple[int, int], Fit], np.ndarray]]  # a path, a name, and what decodes it


def file_source(path: Path) -> Source:
    return str(path), f"{path.parent.name}/{path.name}", functools.partial(decode_image, str(path))


def labelled_sources(plan: Plan, root: Path) -> Iterator[Source]:
    """Images from all over a set of folders, a list or RecordIO."""
    val_root = Path(folder) if (folder := plan.config["data"]["val_root"]) else None
    if not (rec := find_rec(find_parts(root, val_root)[0] or root)):
        yield from map(file_source, sample_images(root, plan.config["seed"], val_root))
        return
    yield from _random_sources(find_images(rec), plan.config["seed"])


def _random_sources(files: ImageFiles, seed: int) -> Iterator[Source]:
    rng = np.random.default_rng(seed)
    for index in rng.choice(len(files), min(len(files), _MAX_TRIED), replace=False).tolist():
        name = f"class {files.class_names[files.labels[index]]}"
        yield files.path(index), name, functools.partial(files.read, index)


def draw_preview(
    plan: Plan,
    built_in: Callable[[tuple[int, int]], Tensor],
    image_sizes: ImageSizes,
    sources: Callable[[Plan, Path], Iterable[Source]] = labelled_sources,
    whole_photos: Callable[[Plan, Augment, list[str]], EncodedImages | None] = lambda *_: None,
) -> None:
    """Write the sheet, under a name that no file has, and print its path.

    Args:
        built_in: Gives the images to show without a ``data.root``, as uint8 ``[N, H, W, 3]`` of that size.
        sources: Gives those of ``data.root``, in the order in which they are tried.
        whole_photos: Gives the files at these paths, if training takes them in place of decoded images.
    """
    config = plan.config
    with console():
        augment = build_augment(plan, image_sizes)
        if dataset := build_datasets(plan).get("dataset"):
            examples = _from_files(_random_sources(dataset, config["seed"]), dataset.folder, image_sizes)
        elif config["data"]["root"] is None:
            examples = _built_in(built_in(image_sizes.decoded), config["seed"])
        else:
            root = existing_path(config["data"]["root"], "data.root")
            examples = _from_files(sources(plan, root), root, image_sizes)
        images = torch.from_numpy(np.stack([decoded for *_, decoded in examples])).permute(0, 3, 1, 2)
        columns = [[(original, [name]) for _, name, original, _ in examples], _column(augment.eval(), images)]
        photos = whole_photos(plan, augment, [path for path, *_ in examples])
        columns += [_column(augment.train(), photos or images) for _ in range(_DRAWS)]
        tiles, captions = zip(*itertools.chain(*zip(*columns, strict=True)), strict=True)
        height, width = image_sizes.model_input
        title = f"Each original, and what the model sees at {height}×{width}"
        sheet = captioned_sheet(title, tiles, captions, columns=_DRAWS + 2)
    folder = Path(config["output_dir"] or new_folder(f"{config['recipe']}-preview"))
    with new_file(folder / "preview.png") as file:
        sheet.save(file, format="png")
    print(file.name)


def _column(augment: Augment, images: Tensor | EncodedImages) -> list[tuple[np.ndarray, list[str]]]:
    """Each image's tile and caption. A column is one batch, so that an image is mixed with the one above."""
    params = augment.sample(images)
    pixels = to_pixels(augment(images, params), mean=augment.mean, std=augment.std)
    captions = [["training" if augment.training else "evaluation"] for _ in pixels]
    if params.policy is not None:
        for caption, ops in zip(captions, params.policy[..., 0].long().tolist(), strict=True):
            caption.append(", ".join(OPS[op] for op in ops))
    if params.mix is not None:
        for row, share in enumerate(params.mix.tolist()):
            captions[row].append(f"{share:.0%} of the {'row above' if row else 'last row'}")
    return list(zip(pixels.permute(0, 2, 3, 1).numpy(), captions, strict=True))


def _built_in(pixels: Tensor, seed: int) -> list[Example]:
    chosen = np.random.default_rng(seed).choice(len(pixels), _IMAGES, replace=False)
    return [("", "built in", image, image) for image in pixels.numpy()[chosen]]


def _from_files(sources: Iterable[Source], root: Path, image_sizes: ImageSizes) -> list[Example]:
    examples: list[Example] = []
    for path, name, read in itertools.islice(sources, _MAX_TRIED):
        try:
            original, decoded = read(ORIGINAL_SIZE, "pad"), read(image_sizes.decoded, image_sizes.fit)
        except UnreadableImageError as error:
            log.warning("Skipping %s: %s.", path, error)
            continue
        examples.append((path, name, original, decoded))
        if len(examples) == _IMAGES:
            break
    if not examples:
        raise UserError(f"Found no readable image in {root}. Set data.root to a folder of images.")
    return examples
