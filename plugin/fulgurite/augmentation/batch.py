"""The images that ``Augment`` is given: stacked, as a list of any sizes, or as encoded files."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..data import EncodedImages
from ..data.images.files import is_file_content
from ..ops.augment.image_list import ImageList, list_shapes, stacked_shapes
from ..ops.augment.images import Output, augment_each
from ..ops.augment.mixing import mix_images
from ..ops.augment_params import AugmentParams, PackedParams, check_params, pack
from ..ops.backend import working_dtype

Images = Tensor | Sequence[Tensor] | Sequence[bytes] | EncodedImages


class Batch:
    """Checked images of any kind. Files are decoded only once their pixels are needed, and then in parts."""

    def __init__(self, images: Images) -> None:
        self._source: Tensor | ImageList | EncodedImages
        if isinstance(images, list | tuple):
            images = EncodedImages.of(images) if images and is_file_content(images[0]) else ImageList(images)  # type: ignore[assignment]
        if isinstance(images, EncodedImages):
            like = torch.empty(0, dtype=torch.uint8, device=images.device)
            heights, widths = images.sizes.T.tolist()
            self.shapes = list_shapes(heights, widths, 3, like)
        else:
            self.shapes = images.shapes() if isinstance(images, ImageList) else stacked_shapes(images)  # type: ignore[arg-type]
        self._source = images  # type: ignore[assignment]

    @classmethod
    def of(cls, images: "Images | Batch") -> "Batch":
        """A caller that draws and then applies may pass one batch to both, which checks a list only once."""
        return images if isinstance(images, Batch) else cls(images)

    def output_size(self, size: tuple[int, int] | None) -> tuple[int, int]:
        if size is not None:
            return size
        if isinstance(self.shapes.sizes, Tensor):
            raise ValueError(
                "One set of draws for a list of images needs Augment's size. To keep each image's own size, "
                "draw for each image[None]."
            )
        return self.shapes.sizes

    def pack(self, params: AugmentParams, size: tuple[int, int]) -> PackedParams:
        count, channels, _, like = self.shapes
        check_params(params, "images", like, count, size, channels)
        return pack(params, working_dtype(like))

    def singles(self, mixes: bool) -> Iterator[Tensor]:
        """Each image of a list as a batch of one, for an ``Augment`` without a size."""
        if mixes:
            raise ValueError("mixup and cutmix need images of one size. Give Augment a size.")
        return (image[None] for part in self._parts() for image in part.images)

    def augment(self, views: list[PackedParams], output: Output) -> list[Tensor]:
        """Give a batch for each of the ``views``."""
        if not isinstance(self._source, EncodedImages):
            return [mix_images(augment_each(self._source, view, output), view) for view in views]
        results: list[list[Tensor]] = [[] for _ in views]
        start = 0
        for part in self._parts():
            for view, done in zip(views, results, strict=True):
                done.append(augment_each(part, view.rows(start, start + len(part.images)), output))
            start += len(part.images)
        joined = [torch.cat(done) if len(done) > 1 else done[0] for done in results]
        return [mix_images(images, view) for images, view in zip(joined, views, strict=True)]

    def _parts(self) -> Iterator[ImageList]:
        source = self._source
        assert not isinstance(source, Tensor)
        yield from [source] if isinstance(source, ImageList) else map(ImageList, source.chunks())
