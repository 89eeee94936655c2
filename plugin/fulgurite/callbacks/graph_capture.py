"""Captures one forward and backward pass of a module in CUDA graphs, and replays them under autograd.

``torch.cuda.make_graphed_callables`` does not fit a run that is under way: its warm-up moves BatchNorm's
statistics, and its gradients are the graph's own buffers, which the next batch overwrites as they accumulate.
"""

import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import foreach_clone, tree_flatten, tree_unflatten
from ..data.images.ahead import decoding_paused

LEAF_TYPES = (Tensor, type(None), bool, int, float, str, torch.dtype, torch.device)
_WARMUP_PASSES = 2  # in which cuDNN chooses its kernels and Triton builds its own


class NotCapturable(Exception):
    """The message says why, of a module called "it"."""


class _WithoutHooks(nn.Module):
    """Lets ``functional_call`` reach a module's eager forward. The module's own hooks have run already."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.forward = module, forward


class Capture:
    """The two graphs, and the tensors that they read and write. Making it leaves no trace in the run.

    Args:
        module: What is captured.
        eager: Its own ``forward``.
        leaves: The flattened arguments of one call.
        structure: What unflattens them into ``(args, kwargs)``.
        device: The GPU.
    """

    def __init__(
        self,
        module: nn.Module,
        eager: Callable[..., Any],
        leaves: Sequence[Any],
        structure: Any,
        device: torch.device,
    ) -> None:
        caller, autocast, stream = (
            _WithoutHooks(module, eager),
            autocast_state(device),
            _capture_stream(device),
        )
        self.inputs = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in leaves
        ]
        parameters = {name: p for name, p in caller.named_parameters() if p.requires_grad}
        # Stand-ins on the same memory keep the capture's stream away from the real ones' gradient hooks.
        stand_ins: dict[str, Tensor] = {name: nn.Parameter(p.detach()) for name, p in parameters.items()}
        sources = [*_needing_grad(self.inputs), *stand_ins.values()]

        def forward() -> tuple[list[Any], Any]:
            # A leaf that needs a gradient may not be changed in place, so the module gets a copy.
            inputs = [x.clone() if _needs_grad(x) else x for x in self.inputs]
            with torch.autocast(device.type, *autocast, cache_enabled=False):
                result = torch.func.functional_call(caller, stand_ins, *tree_unflatten(inputs, structure))
            return tree_flatten(result)

        def backward(outputs: list[Any]) -> Sequence[Tensor | None]:
            if not self.upstream:
                return [None] * len(sources)
            with torch.autocast(device.type, enabled=False):
                return torch.autograd.grad(_needing_grad(outputs), sources, self.upstream, allow_unused=True)

        buffers = {name: (buffer, buffer.clone()) for name, buffer in module.named_buffers()}
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            with torch.cuda.stream(stream):
                for _ in range(_WARMUP_PASSES):
                    outputs, _ = forward()
                    _check_outputs(outputs, sources)
                    self.upstream = [torch.zeros_like(x) for x in _needing_grad(outputs)]
                    backward(outputs)
            for name, buffer in module.named_buffers():
                if name in buffers and buffer is not buffers[name][0]:
                    raise NotCapturable(f"it replaces its buffer {name}, rather than updating it in place")
            if any(stand_ins[name].data_ptr() != p.data_ptr() for name, p in parameters.items()):
                raise NotCapturable("it moves its parameters in memory, as cuDNN's RNNs do")
            gc.collect()  # freeing an old graph in mid-capture would break the capture
            with _capturing(self.forward, None, stream):
                outputs, self.structure = forward()
            grads: Sequence[Tensor | None] = [None] * len(sources)
            if self.upstream:
                with _capturing(self.backward, self.forward.pool(), stream):
                    grads = backward(outputs)
        torch.cuda.current_stream().wait_stream(stream)
        for buffer, before in buffers.values():
            buffer.data.copy_(before)  # unseen by an eager pass that has saved it for its backward

        self.parameters = list(parameters.values())
        self.is_used = [
            grad is not None for grad in grads
        ]  # the others keep a grad of None, as in eager mode
        self.grads = [grad for grad in grads if grad is not None]
        self.is_differentiable = list(map(_needs_grad, outputs))
        self.outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
        self.pending: weakref.ref | None = None  # the autograd node of the latest replay, until its backward

    def awaits_backward(self) -> bool:
        return self.pending is not None and self.pending() is not None

    def replay(self, leaves: Sequence[Any]) -> Any:
        for static, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static.detach().copy_(leaf.detach())
        sources = zip([*_needing_grad(leaves), *self.parameters], self.is_used, strict=True)
        learnt = iter(_Replay.apply(self, *(source for source, is_used in sources if is_used)))
        outputs = [
            next(learnt) if is_differentiable else x.clone() if isinstance(x, Tensor) else x
            for x, is_differentiable in zip(self.outputs, self.is_differentiable, strict=True)
        ]
        return tree_unflatten(outputs, self.structure)


class _Replay(torch.autograd.Function):
    """Gives the outputs that have a gradient. The inputs have been copied in already."""

    @staticmethod
    def forward(ctx: Any, capture: Capture, *sources: Tensor) -> tuple[Tensor, ...]:
        capture.forward.replay()
        ctx.capture, capture.pending = capture, weakref.ref(ctx)
        outputs = zip(capture.outputs, capture.is_differentiable, strict=True)
        return tuple(x.clone() for x, is_differentiable in outputs if is_differentiable)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        capture, ctx.capture = ctx.capture, None  # or a loss that is kept would keep the graphs' memory
        if capture is None or torch.is_grad_enabled():
            raise RuntimeError(
                "CUDA graphs give one backward pass for each forward pass, and no second derivative. "
                "Train without them, or without retain_graph and create_graph."
            )
        capture.pending = None
        for static, grad in zip(capture.upstream, upstream, strict=True):
            static.copy_(grad)
        capture.backward.replay()
        return None, *foreach_clone(capture.grads)


def _needs_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _needing_grad(values: Sequence[Any]) -> list[Tensor]:
    return list(filter(_needs_grad, values))


def autocast_state(device: torch.device) -> tuple[torch.dtype, bool]:
    return torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)


def _check_outputs(outputs: Sequence[Any], sources: Sequence[Tensor]) -> None:
    for output in outputs:
        if not isinstance(output, LEAF_TYPES):
            raise NotCapturable(f"it returns a {type(output).__name__}, not tensors and plain values")
    known, seen = set(map(id, sources)), set()
    nodes: list[Any] = [output.grad_fn for output in _needing_grad(outputs)]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable") and id(node.variable) not in known:
            raise NotCapturable(
                "it uses a tensor that needs a gradient but is no argument or parameter of it"
            )
        nodes += [following for following, _ in node.next_functions]


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    cpu_rng = torch.get_rng_state()
    try:
        with (
            decoding_paused(),
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would not switch back
            # The loader's thread goes on pinning memory, which a capture's usual mode forbids.
            torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"),
            _raising_on_sync(),
        ):
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        detail = str(error).partition("\n")[0]
        raise NotCapturable(
            "a capture allows no wait for the GPU, as in .item(), .cpu(), a tensor in an if, a copy from "
            f"the CPU or a shape that depends on values ({detail})"
        ) from error
    if not torch.equal(cpu_rng, torch.get_rng_state()):
        raise NotCapturable("it draws random numbers on the CPU, which every replay would repeat")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _raising_on_sync() -> Iterator[None]:
    """Have torch refuse a wait for the GPU before CUDA sees it, which would leave the capture broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
