"""``fulgurite check recipe=face``, and ``check checkpoint=MODEL``, which judges the labels too."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import numpy as np

from ...config.planning import Plan
from ...data.loading.image_sets import ImageSet
from ...data.sources.files import ImageFiles
from ...errors import UserError
from ...inference.inputs import alignment_of, require_finite
from ...inference.network import Network
from ...inspection.data_check import DataCheck
from ...inspection.dataset_report import DatasetReport, reporting
from ...inspection.label_report import FILES, LabelCheck
from ...system.console import console
from ..data import FaceData
from ..photos import Photos


class _Data(DataCheck, FaceData):
    @property
    def trains_on_built_in(self) -> bool:
        return not (self.has_training_data or self.extra.are_named)

    @contextmanager
    def error_handler(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self.trains_on_built_in:
                raise
            self.report.add_error(error)

    def load_extra(self, files: ImageFiles) -> tuple[ImageSet, list[int]]:
        """Beside a ``data.root``, these images add to its problems, but not to its images and classes."""
        report = DatasetReport(self.report.workers) if self.has_training_data else self.report
        report.problems, report.fatal = self.report.problems, self.report.fatal
        return self.streamed(files), np.flatnonzero(report.read_files(files)).tolist()


def check(plan: Plan) -> None:
    network, data = _network(plan) if plan.checkpoint else None, _Data.of(plan)
    if network and not data.has_training_data:
        raise UserError("check needs data.root=PATH beside checkpoint=: the images whose labels it judges.")
    data.photos = Photos(alignment_of(plan), data.workers, max_warnings=math.inf)  # each is a problem
    with reporting(plan, FILES if network else ()) as report:
        training = data.has_training_data or data.trains_on_built_in
        data.check_data(report, lambda: data.prepare(training))
        report.notes += [f"To verify on: {measured.describe()}" for measured in data.sets]
        if data.trains_on_built_in:
            for label in data.train_set.labels.tolist():
                report.count([data.class_names[label]])
            for name in data.verification.names if data.is_built_in else []:
                report.count([PurePosixPath(name).parent.name])
        if network and report.images:
            _check_labels(plan, network, data)


def _network(plan: Plan) -> Network:
    with console():
        network = Network(plan)
        network.place(plan.config["trainer"])
    return network


def _check_labels(plan: Plan, network: Network, data: _Data) -> None:
    def embed(pixels: np.ndarray, names: list[str]) -> np.ndarray:
        require_finite(embeddings := network.embed(pixels), names)
        return embeddings

    data.photos.embed = network.embed
    LabelCheck(list(map(data.aligned, data.labelled)), network.image_sizes).add_to(
        data.report, embed, data.batch_size
    )
    if plan.checkpoint and data.root and data.root == plan.checkpoint.values.get("data.root"):
        data.report.notes.append("This model was trained on these labels, so it may agree with wrong ones.")
