"""``fulgurite check recipe=classify``."""

from ..config.planning import Plan
from ..data.sources.tag_list import LabelledSets
from ..inspection.data_check import DataCheck
from ..inspection.dataset_report import reporting
from .data import ClassifyData


class _Data(DataCheck, ClassifyData):
    def prepare(self) -> None:
        self.find(training=True)
        self.decode = "workers"  # every image is tried
        self.read(training=True)


def check(plan: Plan) -> None:
    data = _Data.of(plan)
    with reporting(plan) as report:
        data.check_data(report, data.prepare, LabelledSets(data.multi_label))
        if not data.has_training_data:
            labels = data.train_set.labels.tolist()
            if not (data.val_root or data.val_dataset):
                labels += data.val_labels.ravel().tolist()
            for label in labels:
                report.count([data.class_names[label]])
