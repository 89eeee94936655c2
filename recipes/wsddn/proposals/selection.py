"""Clip, deduplicate and cap a photo's proposals."""

import numpy as np


def select(
    corners: np.ndarray, scores: np.ndarray | None, size: tuple[int, int], max_boxes: int
) -> np.ndarray:
    """Clip the boxes, drop empty and repeated ones, and keep the best ``max_boxes``.

    Among equal scores, or with none, the choice is a fixed shuffle. Files are often sorted by position, so
    their first boxes would all lie on one side. The file's order has no effect on the result.

    Args:
        corners: x1, y1, x2, y2, ``[N, 4]``.
        scores: ``[N]``; NaN counts as the worst.
        size: The photo's height and width.

    Returns:
        float32 ``[R, 4]``, sorted by x1, then y1, x2 and y2.
    """
    boxes = np.clip(corners, 0, size[::-1] * 2).astype(np.float32)
    cost = np.zeros(len(boxes)) if scores is None else np.nan_to_num(-scores, nan=np.inf)
    kept = np.flatnonzero((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))
    kept = kept[np.lexsort((cost[kept], *boxes[kept].T[::-1]))]  # of a repeated box, the best comes first
    kept = np.delete(kept, 1 + np.flatnonzero((boxes[kept[1:]] == boxes[kept[:-1]]).all(axis=1)))
    if len(kept) > max_boxes:
        shuffle = np.random.RandomState(0).permutation(len(kept))  # the same in every release of NumPy
        kept = kept[np.sort(np.lexsort((shuffle, cost[kept]))[:max_boxes])]
    return boxes[kept]
