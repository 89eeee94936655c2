"""``fulgurite check recipe=classify``."""

from ..config.planning import Plan
from ..inspection.dataset_report import surveying
from ..inspection.labelled_images import Rehearsal
from .data import ClassifyData


class _Data(Rehearsal, ClassifyData):
    def prepare(self) -> None:
        self.find(training=True)
        self.read(training=True)


def check(plan: Plan) -> None:
    data = _Data.of(plan)
    with surveying(plan) as survey:
        data.rehearse(survey, data.prepare)
        if data.root is None:
            labels = [*data.train_set.labels.tolist(), *([] if data.val_root else data.val_labels)]
            for label in labels:
                survey.count([data.class_names[label]])
