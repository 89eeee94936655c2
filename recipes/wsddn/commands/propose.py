"""``fulgurite propose``: make a data set's proposals, and write them to one file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_iou

from ...config.planning import Plan
from ...errors import UserError
from ...system.console import console
from ...system.output_folder import atomic_write, new_folder, numbered, writable
from ..annotations.collection import read_photos
from ..photos import Photo
from ..proposals.npz import is_our_npz, write_npz
from ..proposals.source import proposals_for


def recall(photos: Sequence[Photo], proposals: Sequence[np.ndarray], iou: float = 0.5) -> float | None:
    """The share of objects with a proposal at this IoU, difficult ones aside; None without objects."""
    covered = total = 0
    for photo, boxes in zip(photos, proposals, strict=True):
        if photo.truth is None:
            continue
        objects = photo.truth.boxes[~photo.truth.difficult]
        total += len(objects)
        covered += int((box_iou(torch.tensor(objects), torch.tensor(boxes[:, :4])) >= iou).any(dim=1).sum())
    return covered / total if total else None


def propose(plan: Plan) -> None:
    """Fill the cache, write ``proposals.npz``, and print its path last."""
    config, data = plan.config, plan.config["data"]
    with console():
        photos = read_photos(data, config["seed"])
        proposals = proposals_for(photos, config | {"data": data | {"proposals": None}})
    if not any(map(len, proposals)):
        raise UserError(f"Found no readable image in {data['root']}. Set data.root to a folder of photos.")
    path = _write(Path(config["output_dir"] or new_folder("wsddn-proposals")), photos, proposals)
    average = np.mean([len(boxes) for boxes in proposals])
    summary = f"{len(photos):,} photos, with {average:,.0f} proposals each on average."
    if (covered := recall(photos, proposals)) is not None:
        summary += f" Recall at IoU 0.5: {covered:.1%}, and at 0.75: {recall(photos, proposals, 0.75):.1%}."
    print(summary)
    print(path)


def _write(folder: Path, photos: Sequence[Photo], proposals: Sequence[np.ndarray]) -> Path:
    """Replace an earlier ``proposals.npz`` of ours. Anyone else's stays, and ours gets a number."""
    with writable(folder):
        candidates = numbered(folder / "proposals.npz")
        path = next(path for path in candidates if not path.exists() or is_our_npz(path))
        with atomic_write(path) as file:
            write_npz(file, photos, proposals)
    return path
