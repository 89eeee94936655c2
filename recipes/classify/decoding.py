"""Whether training crops come from the whole photo, decoded on the device, or from a fitted copy."""

from pathlib import Path

from fulgurite import Augment
from fulgurite.data import EncodedImages
from fulgurite.data.images.screening import screen_image

from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..data.loading.encoded import gpu_decodes_most
from ..data.loading.torch_dataset import DatasetImages
from ..data.sources.files import ImageFiles
from ..errors import UserError

_MIN_PHOTO_SIDE = 128  # smaller images are quick to decode, and many fit in the cache


def choose_decoding(plan: Plan, augment: Augment, files: ImageFiles | None, *, on_gpu: bool) -> str:
    """Settle ``data.decode``, and make ``augment`` take its images. Validation's come fitted all the same."""
    decode, sizes = plan.config["data"]["decode"], ImageSizes.of(plan.config)
    looks_as_evaluated = plan.config["augment"].get("size") is None and (
        sizes.fit == "crop" or not augment.crop_area
    )
    if decode == "device" and not looks_as_evaluated:
        raise UserError(
            "data.decode=device crops from the whole photo, which suits neither augment.size nor, with "
            "augment.crop_area, data.fit=pad or stretch.\nLeave one of them out."
        )
    if decode == "workers" or not files or isinstance(files, DatasetImages) or not looks_as_evaluated:
        return "workers"
    is_large = min(sizes.decoded) >= _MIN_PHOTO_SIDE
    if decode == "auto" and not (on_gpu and is_large and gpu_decodes_most(files)):
        return "workers"
    augment.size, augment.fit = sizes.model_input, None if augment.crop_area else sizes.fit
    return "device"


def whole_photos(plan: Plan, augment: Augment, paths: list[str]) -> EncodedImages | None:
    """These files for a preview, if training would crop them whole."""
    if not all(Path(path).is_file() for path in paths):
        return None
    files = ImageFiles(Path(), ((path, "") for path in paths))
    on_gpu = plan.config["trainer"]["accelerator"] != "cpu"
    if choose_decoding(plan, augment, files, on_gpu=on_gpu) == "workers":
        return None
    decoded = (screen_image(Path(path).read_bytes(), path, for_gpu=False) for path in paths)
    return EncodedImages(decoded).to("cpu")
