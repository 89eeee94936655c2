"""CSCM's box weights, from a summed-area table of each present class's foreground.

A program of ``_count_bands`` owns one band of rows of one map: it reads the band and writes its own
table. A program of ``_weigh_boxes`` owns one map: it joins the bands through their last rows, scores
the image's boxes with 12 look-ups each, and normalises the scores. An absent class only writes ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import KEEP_ASSERTS, launch
from .tiling import ceil_div

BOXES, BAND_WARPS, BOX_WARPS = 512, 8, 16
BAND, COLUMNS = 16, 256
_JOINED_BANDS, _JOINED_COLUMNS = tl.constexpr(16), tl.constexpr(1024)
_INVALID = tl.constexpr(-1e30)  # the score that marks an invalid box until it gets its weight


@triton.jit(do_not_specialize=["classes", "height", "width"])
def _count_bands(
    maps,
    labels,
    table,
    classes,
    height,
    width,
    image_stride,
    class_stride,
    row_stride,
    column_stride,
    threshold,
    BAND: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    bands = tl.cdiv(height, BAND)
    plane = (tl.program_id(0) // bands).to(tl.int64)
    if tl.load(labels + plane).to(tl.float32) >= 0.5:
        rows = (tl.program_id(0) % bands * BAND + tl.arange(0, BAND)).to(tl.int64)[:, None]
        maps += plane // classes * image_stride + plane % classes * class_stride
        before = tl.zeros((BAND, 1), tl.int32)
        for start in range(0, width, COLUMNS):
            columns = (start + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
            mask = (rows < height) & (columns < width)
            value = tl.load(maps + rows * row_stride + columns * column_stride, mask, 0).to(tl.float32)
            above = tl.cumsum((tl.abs(value) >= threshold).to(tl.int32), 0)
            tl.store(table + (plane * height + rows) * width + columns, before + tl.cumsum(above, 1), mask)
            before += tl.sum(above, 1)[:, None]


@triton.jit
def _join_bands(table, height, width, BAND: tl.constexpr):
    """Make each band's last row count from the top of the map."""
    for start in range(0, width, _JOINED_COLUMNS):
        columns = start + tl.arange(0, _JOINED_COLUMNS)[None, :]
        before = tl.zeros((1, _JOINED_COLUMNS), tl.int32)
        for first in range(0, height, _JOINED_BANDS * BAND):
            rows = first + tl.arange(0, _JOINED_BANDS)[:, None] * BAND + BAND - 1
            mask = (rows < height) & (columns < width)
            counts = tl.load(table + rows * width + columns, mask, 0)
            tl.store(table + rows * width + columns, before + tl.cumsum(counts, 0), mask)
            before += tl.sum(counts, 0)[None, :]


@triton.jit
def _count_to(table, width, x, y, valid, BAND: tl.constexpr):
    """Count the foreground from the map's corner to pixel (x, y), inclusive."""
    valid &= (x >= 0) & (y >= 0)
    within = y % BAND
    joined = tl.load(table + (y - within - 1) * width + x, valid & (y >= BAND) & (within != BAND - 1), 0)
    return joined + tl.load(table + y * width + x, valid, 0)


@triton.jit
def _count_and_area(table, width, x1, y1, x2, y2, valid, BAND: tl.constexpr):
    count = _count_to(table, width, x2, y2, valid, BAND) - _count_to(table, width, x1 - 1, y2, valid, BAND)
    count -= _count_to(table, width, x2, y1 - 1, valid, BAND) - _count_to(
        table, width, x1 - 1, y1 - 1, valid, BAND
    )
    return count, (x2 - x1 + 1) * (y2 - y1 + 1)


@triton.jit
def _span(low, high, limit):
    """Round a box's two ends on one axis, halves away from zero, and say whether they are valid."""
    start, end = tl.floor(low), tl.floor(high)
    start += tl.where(low - start >= 0.5, 1.0, 0.0)
    end += tl.where(high - end >= 0.5, 1.0, 0.0)
    valid = (low > -0.5) & (start < end) & (end < limit)
    return tl.where(valid, start, 0.0).to(tl.int32), tl.where(valid, end, 0.0).to(tl.int32), valid


@triton.jit
def _resized(start, end, length, limit):
    """Give the span of this length about the same centre, rounded exactly and clipped."""
    length = tl.minimum(length, 2.0 * limit)
    low = (start + end + 1 - tl.ceil(length).to(tl.int32)) >> 1
    high = (start + end + 1 + tl.floor(length).to(tl.int32)) >> 1
    return tl.maximum(low, 0), tl.minimum(high, limit - 1)


@triton.jit
def _density(count, area, AREA_SQRT: tl.constexpr):
    size = tl.maximum(area, 1).to(tl.float32)
    return tl.div_rn(count.to(tl.float32), tl.sqrt_rn(size) if AREA_SQRT else size)


@triton.jit
def _score(
    table, pitch, corners, mine, height, width, context_scale, AREA_SQRT: tl.constexpr, BAND: tl.constexpr
):
    left, right = tl.load(corners, mine, 0).to(tl.float32), tl.load(corners + 2, mine, 0).to(tl.float32)
    top, bottom = tl.load(corners + 1, mine, 0).to(tl.float32), tl.load(corners + 3, mine, 0).to(tl.float32)
    x1, x2, valid_x = _span(left, right, width)
    y1, y2, valid_y = _span(top, bottom, height)
    valid = valid_x & valid_y
    across, down = (x2 - x1).to(tl.float32), (y2 - y1).to(tl.float32)
    count, area = _count_and_area(table, pitch, x1, y1, x2, y2, valid, BAND)

    low_x, high_x = _resized(x1, x2, tl.div_rn(across, context_scale), width)
    low_y, high_y = _resized(y1, y2, tl.div_rn(down, context_scale), height)
    inner_count, inner_area = _count_and_area(table, pitch, low_x, low_y, high_x, high_y, valid, BAND)
    low_x, high_x = _resized(x1, x2, across * context_scale, width)
    low_y, high_y = _resized(y1, y2, down * context_scale, height)
    outer_count, outer_area = _count_and_area(table, pitch, low_x, low_y, high_x, high_y, valid, BAND)

    frame = _density(count - inner_count, area - inner_area, AREA_SQRT)
    return tl.where(valid, frame - _density(outer_count - count, outer_area - area, AREA_SQRT), _INVALID)


@triton.jit(do_not_specialize=["count", "classes", "map_height", "map_width"])
def _weigh_boxes(
    table,
    labels,
    predictions,
    rois,
    image_sizes,
    weights,
    positives,
    negatives,
    count,
    classes,
    map_height,
    map_width,
    context_scale,
    AREA_SQRT: tl.constexpr,
    BAND: tl.constexpr,
    BOXES: tl.constexpr,
):
    plane = tl.program_id(0)
    image = plane // classes
    weights += plane % classes
    label = tl.load(labels + plane).to(tl.float32)
    tl.store(positives + plane, label)
    tl.store(negatives + plane, 0.0)

    largest, smallest = 0.0, 0.0
    if label >= 0.5:
        height, width = map_height, map_width
        if image_sizes is not None:
            own_height, own_width = tl.load(image_sizes + 2 * image), tl.load(image_sizes + 2 * image + 1)
            tl.device_assert(
                (own_height >= 0) & (own_height <= height) & (own_width >= 0) & (own_width <= width),
                "fulgurite: image_sizes must be (height, width) pairs that fit the maps",
            )
            height, width = own_height.to(tl.int32), own_width.to(tl.int32)
        plane_table = table + plane.to(tl.int64) * map_height * map_width
        _join_bands(plane_table, map_height, map_width, BAND)
        tl.debug_barrier()  # threads go on to read what others wrote
        for start in range(0, count, BOXES):
            boxes = (start + tl.arange(0, BOXES)).to(tl.int64)
            mine = tl.load(rois + 5 * boxes, boxes < count, -1).to(tl.float32) == image
            if tl.max(mine.to(tl.int32), 0) > 0:
                corners = rois + 5 * boxes + 1
                score = _score(
                    plane_table, map_width, corners, mine, height, width, context_scale, AREA_SQRT, BAND
                )
                tl.store(weights + boxes * classes, score, mine)
                largest = tl.maximum(largest, tl.max(score, 0))
                smallest = tl.minimum(smallest, tl.min(tl.where(score == _INVALID, 0.0, score), 0))
        tl.debug_barrier()

    prediction = tl.load(predictions + plane).to(tl.float32)
    for start in range(0, count, BOXES):
        boxes = (start + tl.arange(0, BOXES)).to(tl.int64)
        index = tl.load(rois + 5 * boxes, boxes < count, 0).to(tl.float32)
        tl.device_assert(
            (index >= 0) & (index < tl.num_programs(0) // classes) & (index == tl.floor(index)),
            "fulgurite: the first column of rois must be the index of an image of the batch",
        )
        mine = (boxes < count) & (index == image)
        weight = tl.full((BOXES,), 1.0, tl.float32)
        if largest > 0:
            score = tl.load(weights + boxes * classes, mine, 0)
            extreme = tl.where(score >= 0, largest, tl.where(score == _INVALID, -score, -smallest))
            weight = prediction * tl.div_rn(score, extreme) + (1 - prediction)
        tl.store(weights + boxes * classes, weight, mine)


def cscm_weights(
    maps: Tensor,
    labels: Tensor,
    predictions: Tensor,
    rois: Tensor,
    image_sizes: Tensor | None,
    outputs: tuple[Tensor, Tensor, Tensor],
    fg_threshold: float,
    context_scale: float,
    area_sqrt: bool,
) -> None:
    """Fill the weights, the positive and the negative labels. All but ``maps`` are contiguous."""
    images, classes, height, width = maps.shape
    table = maps.new_empty(maps.shape, dtype=torch.int32)
    launch(
        _count_bands,
        images * classes * ceil_div(height, BAND),
        (maps, labels, table),
        (classes, height, width, *maps.stride(), fg_threshold, BAND, COLUMNS),
        num_warps=BAND_WARPS,
    )
    launch(
        _weigh_boxes,
        images * classes,
        (table, labels, predictions, rois, image_sizes, *outputs),
        (rois.shape[0], classes, height, width, context_scale, area_sqrt, BAND, BOXES),
        num_warps=BOX_WARPS,
        **KEEP_ASSERTS,
    )
