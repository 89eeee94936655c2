"""``fulgurite predict``: each image's best classes, in a CSV."""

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
        about = {"score": "probability" if classifier.has_probabilities else "margin"}
        write_description(folder / DESCRIPTION, plan, {"image_folder": str(inputs.files.folder)} | about)
        top = min(plan.config["top"] or TOP, len(classifier.class_names))
        ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
        columns = ["file", *(name + rank for rank in ranks for name in ("class", "score"))]
        with (folder / TABLE).open("xb") as file:
            file.write(csv_rows([columns]))
            for names, pixels in inputs.batches():
                scores = classifier.scores(network(torch.from_numpy(pixels).permute(0, 3, 1, 2))).cpu()
                require_finite(scores.numpy(), names)
                rows: list[list[Cell]] = [[name] for name in names]
                for row, *best in zip(rows, *(part.tolist() for part in scores.topk(top)), strict=True):
                    for score, label in zip(*best, strict=True):
                        row += classifier.class_names[label], float(f"{score:.6g}")
                file.write(csv_rows(rows))
                file.flush()
                draft.images += len(names)
        write_description(folder / DESCRIPTION, plan, inputs.report_unreadable(folder) | about)
        print(f"{draft.images:,} images classified.")
