"""``check`` for the recipes on labelled images: their own reading, with a report in place of the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..config.planning import Plan
from ..data.images.sizes import ImageSizes
from ..data.loading.image_sets import ImageSet, StreamedImages
from ..data.loading.module import ImageData
from ..data.loading.unreadable import UnreadableTally
from ..data.sources import layouts
from ..data.sources.files import ImageFiles
from ..data.sources.layouts import existing_path, folder_inside
from ..data.sources.listing import visible_entries
from ..data.sources.outputs import is_our_output
from ..data.sources.recordio import RecordImages
from ..errors import UserError
from ..training.components import build_data
from .dataset_report import DatasetReport


class DataCheck(ImageData):
    """Mixed into a recipe's data, it keeps no pixels, and does not stop at unreadable images."""

    report: DatasetReport
    labelled: list[ImageFiles]  # for training, and then for validation

    @classmethod
    def of(cls, plan: Plan) -> Any:
        return build_data(plan, None, ImageSizes.of(plan.config), cls)

    def check_data(self, report: DatasetReport, prepare: Callable[[], None], sets: Any = layouts) -> None:
        """Read every labelled image, and list whatever else stops ``prepare``, training's first step.

        ``sets`` finds the images, with the functions of ``layouts``.
        """
        self.report, self.labelled = report, []
        root = existing_path(self.root, "data.root") if self.root else None
        val_root = None if self.val_root is None else existing_path(self.val_root, "data.val_root")
        train, val = sets.find_parts(root, val_root)
        for source in filter(None, (train, val)):
            files = (
                sets.training_images(source, val) if folder_inside(source, val) else sets.find_images(source)
            )
            self.load(files)
            self.labelled.append(files)
            if source.is_dir() and not isinstance(files, RecordImages):
                self._list_empty_folders(files)
        for dataset in filter(None, (self.dataset, self.val_dataset)):
            self.load(dataset)
            self.labelled.insert(0 if dataset is self.dataset else len(self.labelled), dataset)
        try:
            prepare()
        except UserError as error:
            if not (self.has_training_data and report.images):
                raise
            report.add_error(error)
        if report.unreadable > UnreadableTally(report.images + report.unreadable).allowed:
            report.notes.append("Over 1% of the images cannot be read, so training would stop.")

    def load(self, files: ImageFiles) -> ImageSet:
        self.report.read_files(files)
        return self.streamed(files)

    def load_checked(self, files: ImageFiles) -> tuple[ImageSet, list[int]]:
        return self.streamed(files), np.flatnonzero(self.report.read_files(files)).tolist()

    def streamed(self, files: ImageFiles) -> ImageSet:
        return StreamedImages(files, self.image_size, self.fit, torch.from_numpy(files.labels), 0)

    def _list_empty_folders(self, files: ImageFiles) -> None:
        classes = set(files.class_names)
        for entry in visible_entries(files.folder):
            folder = files.folder / entry.name
            is_unused = classes and entry.is_dir() and entry.name not in classes
            if is_unused and not visible_entries(folder) and not is_our_output(folder):
                self.report.problems.append(f"{folder} is empty, so it is no class. Fill or remove it.")
