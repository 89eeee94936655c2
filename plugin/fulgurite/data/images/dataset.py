"""Image files as a torch ``Dataset`` that reads them and decodes nothing."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from . import nvjpeg
from .decode import UnreadableImageError
from .files import FileBytes, read_file
from .folders import list_images
from .screening import screen_image

_MOST_STAND_INS = 16


class ImageFileDataset(Dataset[tuple[bytes, Any]]):
    """Image files and their targets, for a ``DataLoader`` with ``collate_fn=collate_files``.

    An item is ``(file, target)``, where ``file`` is the file's ``bytes``. Without classes or ``targets``, the
    target is the file's path. If no file of a batch is readable, the next item that is takes their place.

    Args:
        source: A folder with a folder for each class, a folder of images, or the files' paths.
        targets: With paths, each one's target: a label, a tensor, a detector's dict, or anything else.
        classes: The class folders' names, in the order of their labels. By default they are sorted, as in
            torchvision's ``ImageFolder``. Give the training set's to a validation set, which may lack some.

    Attributes:
        classes: The names by label, or an empty list without class folders.
        targets: Every item's target, with no file read.

    Raises:
        OSError: The folder cannot be listed.
        ValueError: There are no images, or the folders or ``targets`` do not fit.

    Example:
        ```python
        loader = DataLoader(ImageFileDataset("photos/train"), 256, shuffle=True, num_workers=4,
                            pin_memory=True, collate_fn=collate_files)
        ```
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        targets: Any = None,
        *,
        classes: Sequence[str] | None = None,
    ) -> None:
        self.classes: list[str] = []
        if isinstance(source, str | os.PathLike):
            if targets is not None:
                raise ValueError(
                    f"targets go with a list of paths, in its order, not with the folder {source}."
                )
            paths, labels, self.classes = list_images(Path(source).expanduser().absolute(), classes)
            targets = np.array(labels) if self.classes else None
        else:
            if classes is not None:
                raise ValueError("classes names a folder's subfolders. With a list of paths, give targets.")
            paths = [os.path.expanduser(path) for path in source]  # noqa: PTH111 (quicker)
            if not paths:
                raise ValueError("The list of paths is empty. Check the pattern or folder that it came from.")
            if targets is not None and len(targets) != len(paths):
                raise ValueError(
                    f"There are {len(paths):,} paths but {len(targets):,} targets. Give one each."
                )
        # A list of strings would be copied page by page into every forked worker.
        self._paths = np.array([os.fsencode(path) for path in paths])
        self._targets = (
            targets.to_numpy(copy=True) if hasattr(targets, "iloc") else targets
        )  # pandas, by position
        nvjpeg.is_available()  # so that forked workers need not look again

    @property
    def paths(self) -> list[str]:
        """Every file's path. The list is built anew on each use."""
        return [os.fsdecode(path) for path in self._paths]

    @property
    def targets(self) -> Any:
        return self.paths if self._targets is None else self._targets

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[bytes, Any]:
        file = read_file(os.fsdecode(self._paths[index]))
        return file, file.path if self._targets is None else self._targets[index]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[bytes, Any]]:
        """A DataLoader's batch, with a readable file in it if there is one nearby."""
        items = [self[index] for index in indices]
        if not any(map(_is_readable, items)):
            for step in range(1, min(len(self), _MOST_STAND_INS + 1)):
                items.append(self[(indices[-1] + step) % len(self)])
                if _is_readable(items[-1]):
                    break
        return items


def _is_readable(item: Any) -> bool:
    """A subclass's item of another form counts as readable."""
    if not (isinstance(item, tuple) and isinstance(file := item[0], FileBytes)):
        return True
    with suppress(UnreadableImageError):
        file.screened = screen_image(bytes(file), file.path)  # a copy, lest the two hold each other
    return file.screened is not None
