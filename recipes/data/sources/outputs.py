"""Recognise the files that Fulgurite's own commands wrote, so that they are never taken for data.

``output_dir`` may lie inside a set, or be the set's own folder. So our files are known one by one, by the
files that they are written with, and whatever else lies beside them stays the user's.
"""

import os
import re
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from fulgurite.data.images.decode import UnreadableImageError, upright_size

from ...system.output_folder import CHECKPOINTS, CONFIG, HISTORY, METRICS, PICTURES, START, TABLES, UNDONE

MODEL_LABELLED = "model-labelled.json"  # in each folder of photos with a model's boxes
DEVKIT = "VOCdevkit"  # in such a folder, links to its other folders

_RUN_RECORDS = {HISTORY, METRICS, START, UNDONE}
_RUN_FOLDERS = {CHECKPOINTS, "wandb", "tensorboard"}
_RUN_PLOT_OR_TABLE = re.compile(  # a set's name may stand in front
    r"(.*_)?((augmented|roc|scores|confusion|mistakes|detections|class_maps|cscm_weights"
    r"|false_matches|misses|worst_queries)\.png|classes\.csv)"
)
_DETECTIONS = {"detections.json", "detections.csv"}
_LABELLED_SET = re.compile(r"yolo|voc|review(-\d+)?")
_PREDICTIONS = {"predict.json", "classes.csv", "unreadable.csv", "embeddings.npy", "names.npy"}
_IDENTIFIED = {"identify.json", "faces.csv", "unreadable.csv", "drawn"}
_LABEL_CHECK = {"wrong_labels.csv", "wrong_labels.png", "same_identity.csv", "same_identity.png"}
_PREVIEW = re.compile(r"preview(-\d+)?\.png")
_PREVIEW_WIDTH = 1480
_STAMP = re.compile(r"-\d{8}-\d{6}(-\d+)?$")  # ends the name of a default output folder
# A user may want these read, or have files of these names. They are listed, but make no folder a set.
_OTHER_RESULTS = re.compile(
    r"config\.yaml|dataset\.json|model\.(onnx|json)|backbone\.pt|proposals(-\d+)?\.npz"
)


def our_names(folder: Path, names: Set[str]) -> Set[str]:
    """Which of ``names``, the entries of ``folder``, one of our commands wrote."""
    ours = {name for name in names if name.startswith("preview") and _is_preview(folder / name)}
    is_run = _is_run(names)
    if _STAMP.search(folder.name) and (
        is_run or re.search(r"-(preview|predict|identify|check)-\d", folder.name)
    ):
        return names
    if is_run:
        ours |= {CONFIG, *_RUN_RECORDS, *_RUN_FOLDERS, "faceless.csv"}
        ours |= {"split.json", "pairs.txt"} if "split.json" in names else set()
    if folder.name in (PICTURES, TABLES) and _is_run(_names_in(folder.parent)):
        ours |= set(filter(_RUN_PLOT_OR_TABLE.fullmatch, names))
        if all(re.fullmatch(r"[a-z_]+\.(png|csv)", name) for name in names - ours):
            return names
    if "predict.json" in names:
        ours |= _PREDICTIONS
    if "identify.json" in names:
        ours |= _IDENTIFIED
    if "dataset.json" in names:
        ours |= _LABEL_CHECK
    if names >= _DETECTIONS:
        ours |= _DETECTIONS | ({"coco"} if _names_in(folder / "coco") == {"annotations.json"} else set())
    if "detections.json" in names:
        ours.add("drawn")
    if is_run or "detections.json" in names:
        sets = filter(_LABELLED_SET.fullmatch, names)
        ours |= {name for name in sets if MODEL_LABELLED in _names_in(folder / name)}
    if MODEL_LABELLED in names:  # a set that is asked for by its own path is data
        ours |= {MODEL_LABELLED} | ({DEVKIT} if "Annotations" in names else set())
    return ours


def is_our_output(folder: Path) -> bool:
    """Whether ``folder`` holds our results, at any depth, and nothing else."""
    names = {name for name in _names_in(folder) if not name.startswith(".")}
    return bool(names) and all(
        _OTHER_RESULTS.fullmatch(name) or (not (folder / name).is_symlink() and is_our_output(folder / name))
        for name in names - our_names(folder, names)
    )


def _is_run(names: Set[str]) -> bool:
    return CONFIG in names and not names.isdisjoint(_RUN_RECORDS)


def _is_preview(file: Path) -> bool:
    with suppress(UnreadableImageError):
        return bool(_PREVIEW.fullmatch(file.name)) and abs(upright_size(file)[1] - _PREVIEW_WIDTH) <= 1
    return False


def _names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))  # noqa: PTH208 (only the names are wanted)
    return set()
