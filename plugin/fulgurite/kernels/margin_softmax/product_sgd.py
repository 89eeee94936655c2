"""The centres' gradient and their SGD step in one kernel, so that the gradient never reaches memory.

A program owns 64 whole rows, whose gradient fills half of a Hopper multiprocessor's registers. So it steps
them in eight pieces, with the next pieces' loads under way, and the first are loaded before the product. It
moves 20 bytes a number, where cuBLAS and ``sgd`` move 24; with bfloat16 momentum, 16.

A piece is ``[WIDTH / LANE, PIECE, LANE]``. Loaded as a matrix of ``LANE`` columns, each of its rows goes to
one warp, so no sum waits for another warp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..launch import launch
from ..tiling import ceil_div, is_hopper
from .bfloat16 import INTERPRETED, dot
from .normalize import exact_inverse_norm, inverse_norm
from .sgd import as_momentum

WIDTH, MAX_SAMPLES = 512, 512  # at twice that batch, cuBLAS and a separate update are as fast
WARPS, STAGES = 8, 3
_WIDTH, _LANE, _SAMPLES = tl.constexpr(WIDTH), tl.constexpr(128), tl.constexpr(64)
_ROWS, _PIECE = tl.constexpr(64), tl.constexpr(8)
_EARLY, _AHEAD = tl.constexpr(2), tl.constexpr(3)  # pieces loaded during the product, and after it


@triton.jit
def _offsets_and_mask(piece, count):
    lanes = tl.arange(0, _WIDTH // _LANE * _PIECE)[:, None]
    rows = piece * _PIECE + lanes % _PIECE
    offsets = rows * _WIDTH + lanes // _PIECE * _LANE + tl.arange(0, _LANE)[None, :]
    return tl.max_contiguous(offsets, [1, 4]), rows < count  # 16-bit numbers get the layout of the others


@triton.jit
def _load_piece(centers, momentum_buffer, piece, count):
    offsets, mask = _offsets_and_mask(piece, count)
    x = tl.load(centers + offsets, mask, eviction_policy="evict_first")
    return x, tl.load(momentum_buffer + offsets, mask, eviction_policy="evict_first")


@triton.jit
def _row_sums(x):
    return tl.sum(tl.sum(x, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _step_piece(state, settings, loaded, gradient, piece, count):
    centers, momentum_buffer, normalized = state
    lr, momentum, weight_decay = settings
    offsets, mask = _offsets_and_mask(piece, count)
    x, update = tl.reshape(loaded[0], gradient.shape), tl.reshape(loaded[1], gradient.shape).to(tl.float32)
    inverse, gradient = inverse_norm(_row_sums(x * x)), gradient.to(tl.float32)
    along = _row_sums(gradient * x) * inverse * inverse * inverse
    update = momentum * update + gradient * inverse + x * (weight_decay - along)
    stored = as_momentum(update, x, momentum_buffer, centers)
    tl.store(momentum_buffer + offsets, tl.reshape(stored, offsets.shape), mask)
    x -= lr * update
    tl.store(centers + offsets, tl.reshape(x, offsets.shape), mask)
    x *= exact_inverse_norm(_row_sums((x * x).to(tl.float64)))
    tl.store(normalized + offsets, tl.reshape(x, offsets.shape), mask)


@triton.jit
def _halves(x):
    pairs = tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2, x.shape[2]))
    return tl.split(tl.permute(pairs, (0, 2, 3, 1)))


@triton.jit
def _gradient(exp_logits, grad_factor, samples, padded_classes):
    total, rows, columns = tl.zeros((_ROWS, _WIDTH), tl.float32), tl.arange(0, _ROWS), tl.arange(0, _WIDTH)
    tl.assume(samples > 0)
    for start in range(0, samples, _SAMPLES):
        k = start + tl.arange(0, _SAMPLES)
        left = tl.load(exp_logits + (k[None, :] * padded_classes + rows[:, None]), k[None, :] < samples, 0)
        right = tl.load(grad_factor + (k[:, None] * _WIDTH + columns[None, :]), k[:, None] < samples, 0)
        total = dot(left, right, total)
    total = total if INTERPRETED else total.to(tl.bfloat16)
    return tl.permute(tl.reshape(total, (_ROWS, _WIDTH // _LANE, _LANE)), (1, 0, 2))


@triton.jit(do_not_specialize=["first", "count", "samples"])
def _multiply_and_step(
    centers,
    momentum_buffer,
    normalized,
    exp_logits,
    grad_factor,
    lr,
    momentum,
    weight_decay,
    first,
    count,
    samples,
    padded_classes,
):
    row = tl.program_id(0) * _ROWS
    offset = (first + row).to(tl.int64) * _WIDTH
    state, count = (centers + offset, momentum_buffer + offset, normalized + offset), count - row
    loaded = ()
    for piece in tl.static_range(_EARLY):
        loaded += (_load_piece(state[0], state[1], piece, count),)
    gradient = _gradient(exp_logits + row, grad_factor, samples, padded_classes)
    for piece in tl.static_range(_EARLY, _AHEAD):
        loaded += (_load_piece(state[0], state[1], piece, count),)
    top, bottom = _halves(gradient)
    quarters = _halves(top) + _halves(bottom)
    pieces = _halves(quarters[0]) + _halves(quarters[1]) + _halves(quarters[2]) + _halves(quarters[3])
    for piece in tl.static_range(_ROWS // _PIECE):
        if piece + _AHEAD < _ROWS // _PIECE:
            loaded += (_load_piece(state[0], state[1], piece + _AHEAD, count),)
        _step_piece(state, (lr, momentum, weight_decay), loaded[piece], pieces[piece], piece, count)


def fits(centers: Tensor, samples: int) -> bool:
    is_usual = centers.shape[1] == WIDTH and samples <= MAX_SAMPLES and centers.dtype == torch.float32
    return is_usual and (is_hopper(centers.get_device()) or not centers.is_cuda)


def multiply_and_step(
    state: tuple[Tensor, Tensor, Tensor],
    chunk: slice,
    exp_logits: Tensor,
    grad_factor: Tensor,
    settings: tuple[float, float, float],
) -> None:
    """Do what ``sgd.step_rows`` does with ``exp_logits.T @ grad_factor``, both contiguous and bfloat16."""
    count = chunk.stop - chunk.start
    launch(
        _multiply_and_step,
        ceil_div(count, _ROWS.value),
        (*state, exp_logits, grad_factor),
        (chunk.start, count, *exp_logits.shape),
        settings,
        num_warps=WARPS,
        num_stages=STAGES if exp_logits.is_cuda else 1,
    )
