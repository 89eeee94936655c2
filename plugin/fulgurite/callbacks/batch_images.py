"""A batch's images, in any form that ``Augment`` takes, and each view that is drawn of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..augmentation import Augment
from ..augmentation.batch import Batch
from ..augmentation.effects import moves_at_random
from ..data import EncodedImages
from ..data.images.files import is_file_content
from ..ops.augment_params import AugmentParams
from .batch_keys import EACH, Key, MissingKeyError, Route, get, naming, put, route_to

Images = Tensor | list[Tensor] | EncodedImages
Size = tuple[int, int]


def images_route(batch: Any, key: Key) -> Route:
    """Give the way to the images. A batch that is nothing else needs no key."""
    if isinstance(batch, Tensor | EncodedImages):
        return ()
    is_list = isinstance(batch, list | tuple) and len(batch) > 0
    if is_list and (all(map(is_file_content, batch)) or all(map(_is_one_image, batch))):
        return ()
    return route_to(batch, key)


def pack_files(batch: Any, key: Key) -> Any:
    """Make one leaf of a list of files. Lightning would visit every byte, or send the files to the GPU."""
    try:
        route = images_route(batch, key)
    except MissingKeyError:  # a transfer hook may yet put them there
        return batch
    if not _are_files(files := get(batch, route)):
        return batch
    with naming("key", key):
        if EACH in route:
            raise TypeError("found a file in each record. Give the DataLoader collate_fn=collate_files.")
        try:
            return put(batch, {route: EncodedImages.of(files)})
        except ValueError as error:
            raise ValueError(f"{error} collate_fn=collate_files leaves such files out.") from None


def checked_images(entry: Any, device: torch.device | None = None) -> Images:
    """Give plain tensors, or files that will be decoded on ``device``. ``Augment`` checks the rest."""
    if _are_files(entry):
        entry = EncodedImages.of(entry)
    if isinstance(entry, EncodedImages):
        return entry if device is None else entry.to(device)  # a transfer hook may have passed it over
    if isinstance(entry, Tensor):
        return plain(entry)
    found = f"a {type(entry).__name__}"
    if isinstance(entry, list | tuple):
        if entry and all(isinstance(image, Tensor) for image in entry):
            return [*map(plain, entry)]
        found += f" of {' and '.join(sorted({type(image).__name__ for image in entry})) or 'nothing'}"
    raise TypeError(
        f"found {found}, not images. Name the entry that holds them: an [N, C, H, W] tensor, a list of "
        "[C, H, W] tensors or of files' bytes, or EncodedImages."
    )


def are_images(entry: Any) -> bool:
    if isinstance(entry, list | tuple):
        return bool(entry) and (is_file_content(entry[0]) or _is_one_image(entry[0]))
    return isinstance(entry, EncodedImages) or (isinstance(entry, Tensor) and entry.ndim == 4)


def plain(tensor: Tensor) -> Tensor:
    """Drop a subclass, whose every operation would go through Python."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def sizes_of(images: Images) -> list[Size]:
    if isinstance(images, EncodedImages):
        return [(height, width) for height, width in images.sizes.tolist()]
    if isinstance(images, Tensor):
        return [(images.shape[-2], images.shape[-1])] * len(images)
    return [(image.shape[-2], image.shape[-1]) for image in images]


def moves_pixels(augment: Augment, images: Images) -> bool:
    """Whether an annotation of these images would be wrong, in any stage, if it stayed as it is."""
    if augment.size is not None and not (isinstance(images, Tensor) and images.shape[-2:] == augment.size):
        return True
    return augment.crop_fraction < 1 or moves_at_random(augment)


@dataclass
class View:
    """Augmented images, with the draws that move their annotations.

    Attributes:
        images: Stacked, or a list if each kept its own size.
        draws: One for the stack, or one for each of the list.
        image_size: Of the source, if that was stacked.
    """

    augment: Augment
    images: Tensor | list[Tensor]
    draws: list[AugmentParams]
    image_size: Size | None = None

    def move(self, kind: str, value: Any, flip_pairs: Sequence[Sequence[int]] | None = None) -> Any:
        """Move ``"boxes"``, ``"points"`` or ``"masks"``: a tensor, or a list of each image's."""

        def move(value: Any, params: AugmentParams, size: Size | None) -> Any:
            if kind == "points":
                return self.augment.move_points(value, params, size, flip_pairs=flip_pairs)
            if kind == "boxes":
                return self.augment.move_boxes(value, params, size)
            return self.augment.move_masks(value, params)

        if isinstance(self.images, Tensor):
            return move(value, self.draws[0], self.image_size)
        each = zip(value, self.draws, sizes_of(self.images), strict=True)
        moved = [move([part], params, size)[0] for part, params, size in each]
        return torch.stack(moved) if isinstance(value, Tensor) else moved


def draw_views(augment: Augment, images: Images, generator: torch.Generator | None) -> list[View]:
    """Augment the images once for each of ``augment.views``. Files are decoded once."""
    if isinstance(images, Tensor) or augment.size is not None:
        checked: Any = images if isinstance(images, Tensor) else Batch(images)
        draws = [augment.sample(checked, generator=generator) for _ in range(augment.views)]
        results = augment(checked, draws) if len(draws) > 1 else [augment(checked, draws[0])]
        size = (images.shape[-2], images.shape[-1]) if isinstance(images, Tensor) else None
        return [View(augment, result, [params], size) for result, params in zip(results, draws, strict=True)]
    singles = [draw_views(augment, image, generator) for image in Batch(images).singles(augment.mixes)]
    return [
        View(augment, [one.images[0] for one in view], [one.draws[0] for one in view])
        for view in zip(*singles, strict=True)
    ]


def is_one_call(augment: Augment, images: Images) -> bool:
    """Whether calling the module gives :func:`draw_views`' only view, and no labels need its draws."""
    is_stack = isinstance(images, Tensor) and images.ndim == 4
    is_ours = type(augment) is Augment  # a subclass may have its own ``sample``
    return is_stack and is_ours and augment.views == 1 and not augment.mixes


def _are_files(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and bool(entry) and is_file_content(entry[0])


def _is_one_image(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.ndim == 3 and entry.shape[0] <= 4
