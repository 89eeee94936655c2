"""``fulgurite preview``: what a recipe's augmentation does to a few images. No model, trainer or logger."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config.planning import Plan
from ..data.images.decode import Fit, UnreadableImageError, decode_image
from ..data.images.framing import Framing
from ..data.sources.layouts import existing_path, find_images, find_parts, find_rec
from ..data.sources.sampling import sample_images
from ..errors import UserError
from ..system.console import console
from ..system.output_folder import new_file, new_folder
from ..tracking.plots import captioned_sheet, to_pixels
from ..training.components import build_augment, recipe_module

log = logging.getLogger(__name__)

_IMAGES, _DRAWS = 8, 6
_MOST_TRIED = 4 * _IMAGES
_MOST_OPENED = 500  # of a detection set's split
_ORIGINAL_SIZE = (256, 256)

Example = tuple[str, np.ndarray, np.ndarray]  # a name, the whole image, and what the augmentation is given
Source = tuple[str, str, Callable[[tuple[int, int], Fit], np.ndarray]]  # a path, a name, and what decodes it


def preview(plan: Plan) -> None:
    """Write the sheet, under a name that no file has, and print its path."""
    config, framing = plan.config, Framing.of(plan.config)
    with console():
        augment = build_augment(plan, framing)
        examples = _built_in(plan, framing) if config["data"]["root"] is None else _from_files(plan, framing)
        tiles, captions = [], []
        for name, original, decoded in examples:
            image = torch.tensor(decoded).permute(2, 0, 1)
            views = [augment.eval()(image[None]), augment.train()(image.repeat(_DRAWS, 1, 1, 1))]
            pixels = to_pixels(torch.cat(views), mean=augment.mean, std=augment.std)
            tiles += [original, *pixels.permute(0, 2, 3, 1).numpy()]
            captions += [[name], ["evaluation"], *[["training"]] * _DRAWS]
        height, width = framing.seen
        title = f"Each original, and what the model sees at {height}×{width}"
        sheet = captioned_sheet(title, tiles, captions, columns=_DRAWS + 2)
    folder = Path(config["output_dir"] or new_folder(f"{config['recipe']}-preview"))
    with new_file(folder / "preview.png") as file:
        sheet.save(file, format="png")
    print(file.name)


def _built_in(plan: Plan, framing: Framing) -> list[Example]:
    pixels: Tensor = recipe_module(plan).built_in_images(framing.decoded)
    chosen = np.random.default_rng(plan.config["seed"]).choice(len(pixels), _IMAGES, replace=False)
    return [("built in", image, image) for image in pixels.numpy()[chosen]]


def _from_files(plan: Plan, framing: Framing) -> list[Example]:
    root = existing_path(plan.config["data"]["root"], "data.root")
    examples: list[Example] = []
    for path, name, read in itertools.islice(_sources(plan, root), _MOST_TRIED):
        try:
            original, decoded = read(_ORIGINAL_SIZE, "pad"), read(framing.decoded, framing.fit)
        except UnreadableImageError as error:
            log.warning("Skipping %s: %s.", path, error)
            continue
        examples.append((name, original, decoded))
        if len(examples) == _IMAGES:
            break
    if not examples:
        raise UserError(f"Found no readable image in {root}. Set data.root to a folder of images.")
    return examples


def _sources(plan: Plan, root: Path) -> Iterator[Source]:
    if plan.config["recipe"] != "wsddn" and (rec := find_rec(find_parts(root, _val_root(plan))[0] or root)):
        files, rng = find_images(rec), np.random.default_rng(plan.config["seed"])
        for index in rng.choice(len(files), min(len(files), _MOST_TRIED), replace=False).tolist():
            name = f"class {files.class_names[files.labels[index]]}"
            yield files.path(index), name, functools.partial(files.read, index)
    else:
        for path in _sample(plan, root):
            yield str(path), f"{path.parent.name}/{path.name}", functools.partial(decode_image, str(path))


def _val_root(plan: Plan) -> Path | None:
    return Path(folder) if (folder := plan.config["data"]["val_root"]) else None


def _sample(plan: Plan, root: Path) -> Iterator[Path]:
    """A detection set's annotations say where its photos are, and its folder may hold masks too."""
    data, seed = plan.config["data"], plan.config["seed"]
    if plan.config["recipe"] != "wsddn":
        return sample_images(root, seed, _val_root(plan))
    from ..wsddn.annotations.collection import read_photos

    photos = read_photos(data | {"limit": data["limit"] or _MOST_OPENED}, seed)
    return (photos[index].path for index in np.random.default_rng(seed).permutation(len(photos)))
