"""L2 normalisation of rows, and its gradient.

A program owns a few whole rows. It reads each input once and writes each output once.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import TILE, ceil_div, next_power_of_2, round_up

ELEMENTS_PER_PROGRAM = 2048
REFRESH_PROGRAMS = 1024


@triton.jit
def inverse_norm(squares):
    """One over the norm, which is kept above 1e-12 as in ``F.normalize``, and is 1 for a row of zeros."""
    norm = tl.sqrt_rn(squares)
    return tl.div_rn(1.0, tl.where(norm == 0, 1.0, tl.where(norm < 1e-12, 1e-12, norm)))


@triton.jit
def exact_inverse_norm(squares):
    """From a float64 sum, whose order does not show in float32: so a resumed run caches the same bits."""
    return inverse_norm(squares.to(tl.float32))


@triton.jit
def l2_normalize(x):
    return x * exact_inverse_norm(tl.sum((x * x).to(tl.float64), -1, keep_dims=True))


@triton.jit
def l2_normalize_backward(gradient, x):
    """Turn the gradient for the normalised rows of ``x`` into that for ``x``."""
    inverse = inverse_norm(tl.sum(x * x, 1))[:, None]
    x *= inverse
    return (gradient - x * tl.sum(gradient * x, 1)[:, None]) * inverse


@triton.jit
def _tile(program, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.arange(0, WIDTH).to(tl.int64)[None, :]


@triton.jit(do_not_specialize=["count", "padded_count"])
def _normalize(
    source,
    output,
    count,
    width,
    padded_count,
    padded_width,
    row_stride,
    column_stride,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, columns = _tile(tl.program_id(0), ROWS, WIDTH)
    x = tl.load(source + rows * row_stride + columns * column_stride, (rows < count) & (columns < width), 0)
    mask = (rows < padded_count) & (columns < padded_width)
    tl.store(output + rows * padded_width + columns, l2_normalize(x.to(tl.float32)), mask)


@triton.jit
def _refresh_span(
    source, normalized, start, count, span, width, padded_width, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """Check the first few of ``span`` rows, and rewrite all only if those are stale."""
    stop, columns = tl.minimum(start + span, count), tl.arange(0, WIDTH)[None, :]
    rows = start + tl.arange(0, ROWS)[:, None]
    mask = (rows < stop) & (columns < width)
    fresh = l2_normalize(tl.load(source + rows * width + columns, mask, 0).to(tl.float32))
    error = tl.abs(tl.load(normalized + rows * padded_width + columns, mask, 0).to(tl.float32) - fresh)
    if tl.min((error <= 1e-3 * tl.abs(fresh) + 1e-6).to(tl.int32)) == 0:  # twice float16's rounding
        while start < stop:
            rows = start + tl.arange(0, ROWS)[:, None]
            mask = (rows < stop) & (columns < width)
            x = tl.load(source + rows * width + columns, mask, 0).to(tl.float32)
            tl.store(normalized + rows * padded_width + columns, l2_normalize(x), mask)
            start += ROWS


@triton.jit(do_not_specialize=["count", "span", "samples"])
def _refresh(
    source,
    normalized,
    embeddings,
    labels,
    normalized_embeddings,
    copied_labels,
    count,
    span,
    samples,
    width,
    padded_width,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    row_stride,
    column_stride,
):
    """The first programs own ``span`` centres each. Any others take a batch, which saves two launches."""
    batch_program = tl.program_id(0) - tl.cdiv(count, span)
    if batch_program < 0:
        start = tl.program_id(0).to(tl.int64) * span
        _refresh_span(source, normalized, start, count, span, width, padded_width, ROWS, WIDTH)
    elif embeddings is not None:
        rows, columns = _tile(batch_program, ROWS, WIDTH)
        has_row = rows < samples
        x = tl.load(embeddings + rows * row_stride + columns * column_stride, has_row & (columns < width), 0)
        x = l2_normalize(x.to(tl.float32))
        tl.store(normalized_embeddings + rows * padded_width + columns, x, columns < padded_width)
        tl.store(copied_labels + rows, tl.load(labels + rows, has_row), has_row)


@triton.jit(do_not_specialize=["count"])
def _normalize_backward(
    source,
    normalized_grad,
    output,
    count,
    width,
    padded_width,
    row_stride,
    column_stride,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, columns = _tile(tl.program_id(0), ROWS, WIDTH)
    mask = (rows < count) & (columns < width)
    x = tl.load(source + rows * row_stride + columns * column_stride, mask, 0).to(tl.float32)
    gradient = tl.load(normalized_grad + rows * padded_width + columns, mask, 0).to(tl.float32)
    tl.store(output + rows * width + columns, l2_normalize_backward(gradient, x), mask)


@functools.cache
def row_tile(padded_width: int) -> tuple[int, int, int]:
    """Give the rows, the columns and the warps of a program that holds whole rows."""
    width = next_power_of_2(padded_width)
    return max(ELEMENTS_PER_PROGRAM // width, 1), width, min(max(width // 512, 4), 16)


def normalize(source: Tensor, output: Tensor) -> None:
    """Write the normalised rows to the contiguous ``output``, and zeros where that is larger."""
    rows, width, warps = row_tile(output.shape[1])
    scalars = *source.shape, *output.shape, *source.stride(), rows, width
    launch(_normalize, ceil_div(output.shape[0], rows), (source, output), scalars, num_warps=warps)


@functools.lru_cache(256)
def _refresh_layout(
    shape: tuple[int, int], padded_width: int, samples: int
) -> tuple[int, tuple[int, ...], int, int]:
    """Give the programs, the scalars, the warps and the batch's padded size."""
    (count, width), (rows, tile, warps) = shape, row_tile(padded_width)
    span, padded_samples = max(ceil_div(count, REFRESH_PROGRAMS), rows), round_up(samples, TILE)
    scalars = count, span, samples, width, padded_width, rows, tile
    return ceil_div(count, span) + padded_samples // rows, scalars, warps, padded_samples


def refresh(source: Tensor, normalized: Tensor) -> None:
    """Spot-check cached ``normalized`` rows against their contiguous ``source``; rewrite the stale parts."""
    programs, scalars, warps, _ = _refresh_layout(source.shape, normalized.shape[1], 0)
    launch(
        _refresh, programs, (source, normalized, None, None, None, None), (*scalars, 0, 0), num_warps=warps
    )


def refresh_with_batch(
    source: Tensor, normalized: Tensor, embeddings: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Also give the ``embeddings``, normalised and padded like the centres, and a copy of the ``labels``."""
    samples, padded_width = labels.numel(), normalized.shape[1]
    programs, scalars, warps, padded_samples = _refresh_layout(source.shape, padded_width, samples)
    results = normalized.new_empty(padded_samples, padded_width), labels.new_empty(samples)
    tensors = source, normalized, embeddings, labels, *results
    launch(_refresh, programs, tensors, scalars + embeddings.stride(), num_warps=warps)
    return results


def normalize_backward(source: Tensor, normalized_grad: Tensor, output: Tensor) -> None:
    """Turn the padded gradient of the normalised rows into that of ``source``. ``output`` is contiguous."""
    rows, width, warps = row_tile(normalized_grad.shape[1])
    scalars = *output.shape, normalized_grad.shape[1], *source.stride(), rows, width
    tensors = source, normalized_grad, output
    launch(_normalize_backward, ceil_div(output.shape[0], rows), tensors, scalars, num_warps=warps)
