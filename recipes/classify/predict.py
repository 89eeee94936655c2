"""``fulgurite predict``: each image's best classes, in a CSV."""

from typing import Any

import torch

from ..config.planning import Plan
from ..inference.inputs import DESCRIPTION, UNREADABLE, Inputs, require_finite
from ..inference.network import Network
from ..inference.results import incremental_results, write_description
from ..system.spreadsheet import Cell, csv_rows
from .classifier import Classifier
from .metrics import TOP

TABLE = "classes.csv"


def predict(plan: Plan) -> None:
    """Classify the input, writing each batch's rows straight to disk."""
    with incremental_results(plan, (TABLE, UNREADABLE, DESCRIPTION)) as draft:
        folder, network = draft.folder, Network(plan)
        network.place(plan.config["trainer"])
        classifier, inputs = Classifier(plan, network), Inputs(plan)
        about: dict[str, Any] = {"score": "probability" if classifier.has_probabilities else "margin"}
        about |= {"multi_label": classifier.multi_label}
        write_description(folder / DESCRIPTION, plan, {"image_folder": str(inputs.files.folder)} | about)
        top = min(plan.config["top"] or TOP, len(classifier.class_names))
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        columns = [
            "file",
            *["tags"] * classifier.multi_label,
            *(name + rank for rank in ranks for name in ("class", "score")),
        ]
        with (folder / TABLE).open("xb") as file:
            file.write(csv_rows([columns]))
            for names, pixels in inputs.batches():
                scores = classifier(pixels)
                require_finite(scores, names)
                rows: list[list[Cell]] = [[name] for name in names]
                if classifier.multi_label:
                    for row, tags in zip(rows, classifier.names(scores), strict=True):
                        row.append(";".join(tags))
                for row, *best in zip(
                    rows, *(part.tolist() for part in torch.from_numpy(scores).topk(top)), strict=True
                ):
                    for score, label in zip(*best, strict=True):
                        row += classifier.class_names[label], float(f"{score:.6g}")
                file.write(csv_rows(rows))
                file.flush()
                draft.images += len(names)
        write_description(folder / DESCRIPTION, plan, inputs.report_unreadable(folder) | about)
        print(f"{draft.images:,} images classified.")
