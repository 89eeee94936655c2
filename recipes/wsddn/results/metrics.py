"""Detection metrics: mAP and CorLoc where boxes are known, and tag mAP, F1 and accuracy."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fulgurite import COCOAveragePrecision, CorLoc, VOCAveragePrecision

from ...tracking.report import TRAIN_SET, Report
from ..photos import Detections, Photo
from .chance import Proposals, corloc_chance, map_chance, tag_chances
from .diagnosis import consistency
from .drawing import detection_sheet, examples
from .thresholds import choose_thresholds, counts_by_threshold, cross_validated

_CORLOC = f"{TRAIN_SET}/corloc"


def evaluate(
    class_names: Sequence[str],
    val: Sequence[Photo],
    found: Sequence[Detections],
    train: Sequence[Photo] = (),
    found_in_train: Sequence[Detections] = (),
    *,
    eleven_point: bool = True,
    thresholds: np.ndarray | None = None,
    chosen_here: bool = False,
    proposals: Proposals | None = None,
    is_calibrated: bool = False,
) -> tuple[Report, np.ndarray]:
    """Score the detections of all ranks' photos. Nothing is exchanged with other ranks.

    Args:
        val: Held-out photos, with an entry of ``found`` for each.
        train: Photos to measure CorLoc on, with an entry of ``found_in_train`` for each.
        eleven_point: VOC2007's average precision, rather than the later one.
        thresholds: A checkpoint's own, ``[C]``. None chooses them on the tags of ``val``.
        chosen_here: The given ones may have been chosen on some of ``val``. Then, as with None, each photo
            is judged by thresholds that are chosen on the others.
        proposals: Each photo's, for what a random one of them would score.
        is_calibrated: See :func:`choose_thresholds`.

    Returns:
        The report, and the thresholds for new photos, float32 ``[C]``.
    """
    classes = len(class_names)
    scores, tagged = np.zeros((len(val), classes), np.float32), np.zeros((len(val), classes), bool)
    for row, (photo, detections) in enumerate(zip(val, found, strict=True)):
        scores[row], tagged[row, list(photo.tags)] = detections.top_scores, True
    chosen_here = chosen_here or thresholds is None
    limits = (
        choose_thresholds(scores, tagged, is_calibrated)
        if thresholds is None
        else np.asarray(thresholds, np.float32)
    )
    predicted = cross_validated(scores, tagged, is_calibrated) if chosen_here else scores > limits

    average_precision = VOCAveragePrecision(classes, eleven_point=eleven_point, sync_on_compute=False)
    top_boxes = [_top_boxes_of(each) for each in found_in_train]
    per_class = {
        "map": _measure(average_precision, val, found),
        "coco_map": _measure(COCOAveragePrecision(classes, sync_on_compute=False), *_by_id(val, found)),
        _CORLOC: _measure(CorLoc(classes, sync_on_compute=False), train, top_boxes),
        "tag_f1": _tag_f1(predicted, tagged),
        "tag_map": np.array(list(map(_tag_average_precision, scores.T, tagged.T))),
    }
    metrics = {name: float(np.nanmean(each)) for name, each in per_class.items() if not np.isnan(each).all()}
    if val:
        metrics["tag_accuracy"] = float((predicted == tagged).all(1).mean())
    if (agreed := consistency(val, found)) is not None:
        metrics["consistency"] = agreed
    if "tag_map" in metrics:
        metrics["proxy_score"] = metrics["tag_map"] * metrics.get("consistency", 1)

    report = Report(metrics, chance=tag_chances(tagged))
    if "map" in metrics:
        report.chance["map"] = map_chance(val, classes, eleven_point, proposals)
    if _CORLOC in metrics:
        report.chance[_CORLOC] = corloc_chance(train, classes, proposals)
    report.lines += _box_lines(report, val, train, eleven_point)
    report.lines += _tag_lines(report, class_names, tagged, chosen_here)
    report.overlays["detections"] = shown = functools.cache(lambda: examples(class_names, val, found, limits))
    report.plots["detections"] = lambda: detection_sheet(shown())
    report.tables["classes"] = [
        {
            "class": name,
            "photos": int(tagged[:, label].sum()),
            "AP": _cell(per_class["map"][label]),
            "COCO AP": _cell(per_class["coco_map"][label]),
            "CorLoc": _cell(per_class[_CORLOC][label]),
            "tag F1": _cell(per_class["tag_f1"][label]),
            "threshold": float(str(limits[label])),  # float32's own digits
        }
        for label, name in enumerate(class_names)
    ]
    return report, limits


def _measure(
    metric: VOCAveragePrecision | COCOAveragePrecision | CorLoc,
    photos: Sequence[Photo],
    found: Sequence[Detections],
) -> np.ndarray:
    """Compute the metric for each class, on the photos whose boxes are known."""
    known = [(each, photo.truth) for photo, each in zip(photos, found, strict=True) if photo.truth]
    preds = [{"boxes": each.boxes, "scores": each.scores, "labels": each.labels} for each, _ in known]
    target = [
        {"boxes": each.boxes, "labels": each.labels, "difficult": each.difficult}
        | ({} if each.crowd is None else {"iscrowd": each.crowd})
        for _, each in known
    ]
    return metric(preds, target)["per_class"].numpy()


def _by_id(photos: Sequence[Photo], found: Sequence[Detections]) -> tuple[list[Photo], list[Detections]]:
    """In the order of COCO's image ids, where they have them, which settles ties in pycocotools."""
    ids = [photo.id if isinstance(photo.id, int) else 0 for photo in photos]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    return [photos[place] for place in order], [found[place] for place in order]


def _top_boxes_of(found: Detections) -> Detections:
    boxes, scores = found.top_boxes, found.top_scores
    return Detections(boxes, scores, np.arange(len(scores)), boxes, scores)


def _tag_f1(predicted: np.ndarray, tagged: np.ndarray) -> np.ndarray:
    f1 = 2 * (predicted & tagged).sum(0) / np.maximum(predicted.sum(0) + tagged.sum(0), 1)
    return np.where(tagged.any(0), f1, np.nan)


def _tag_average_precision(scores: np.ndarray, tagged: np.ndarray) -> float:
    """The precision at each tagged photo's score, averaged."""
    if not tagged.any():
        return math.nan
    _, accepted, right = counts_by_threshold(scores, tagged)
    return float(np.diff(right, prepend=0) @ (right / accepted) / right[-1])


def _box_lines(report: Report, val: Sequence[Photo], train: Sequence[Photo], eleven_point: bool) -> list[str]:
    with_val, with_train = (sum(photo.truth is not None for photo in photos) for photos in (val, train))
    lines = [
        "No mAP: the validation photos have no boxes to find. Judge the boxes by pictures/detections.png"
    ]
    if "map" in report.metrics:
        rule = "VOC07's 11 points" if eleven_point else "VOC's area"
        value = report.beside_chance("map")
        lines = [
            f"mAP {value} by {rule}, on {with_val:,} validation photos with known boxes",
            f"COCO's mAP {report.metrics['coco_map']:.4f}, the mean over IoU 0.5 to 0.95",
        ]
    if _CORLOC in report.metrics:
        value = report.beside_chance(_CORLOC)
        lines.append(f"CorLoc {value}, on {with_train:,} training photos with known boxes")
    return lines


def _tag_lines(
    report: Report, class_names: Sequence[str], tagged: np.ndarray, chosen_here: bool
) -> list[str]:
    if "tag_map" not in report.metrics:
        return [f"No tag mAP or F1: none of the {len(tagged):,} validation photos has a tag"]
    source = "cross-validated thresholds" if chosen_here else "the checkpoint's thresholds"
    lines = [
        f"Tag mAP {report.beside_chance('tag_map')}, on {len(tagged):,} validation photos",
        f"Tag F1 {report.beside_chance('tag_f1')}, at {source}",
        f"Tag accuracy {report.beside_chance('tag_accuracy')}: the share of photos with every tag right",
    ]
    for extent, unfounded in (("no", ~tagged.any(0)), ("every", tagged.all(0))):
        if chosen_here and (names := list(itertools.compress(class_names, np.asarray(unfounded)))):
            some = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if names[5:] else "")
            lines.append(f"The threshold is a guess for a class in {extent} validation photo: {some}")
    return lines


def _cell(value: float) -> float | None:
    return None if math.isnan(value) else round(float(value), 4)
