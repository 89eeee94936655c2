"""Replay a backbone's training passes from CUDA graphs, which spares the host a thousand launches.

``torch.cuda.make_graphed_callables`` does not fit a run that is under way: its rehearsals move BatchNorm's
statistics, and its gradients are the graph's own buffers, which the next batch overwrites as they accumulate.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_REHEARSALS = 2  # in which cuDNN chooses its kernels and Triton builds its own
_CROWDED = 0.4  # of the device's memory


def replay_in_training(backbone: nn.Module) -> None:
    """Capture at the first training batch. Evaluation, and batches of another shape, run as before."""
    backbone.forward = _Replayer(backbone, backbone.forward)


class _Replayer:
    def __init__(self, backbone: nn.Module, eager: Callable[[Tensor], Tensor]) -> None:
        self._backbone, self._eager, self._modules = backbone, eager, list(backbone.modules())
        self._capture: _Capture | None = None
        self._modes: list[bool] = []
        self._is_capturing = False

    def __call__(self, images: Tensor) -> Tensor:
        learns = self._backbone.training and torch.is_grad_enabled()
        if self._is_capturing:
            return self._eager(images)
        if not learns or torch.is_anomaly_enabled():
            return self._without_graphs(images)
        modes = [module.training for module in self._modules]
        if self._capture is None or modes != self._modes:  # fine-tuning thaws a part in mid-run
            self._capture, self._modes, self._is_capturing = None, modes, True
            try:
                self._capture = _Capture(self._backbone, images, _capture_stream(images.device))
            finally:
                self._is_capturing = False
        if (images.shape, images.dtype) != (self._capture.images.shape, self._capture.images.dtype):
            return self._without_graphs(images)
        return _Replay.apply(self._capture, images, *self._capture.parameters)

    def _without_graphs(self, images: Tensor) -> Tensor:
        """Graphs never lend out their memory, so on a crowded device they go, to be captured again."""
        if self._capture is not None and _share_in_use(images.device) > _CROWDED:
            self._capture = None
        return self._eager(images)


def _share_in_use(device: torch.device) -> float:
    return torch.cuda.memory_reserved(device) / torch.cuda.get_device_properties(device).total_memory


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class _Capture:
    """The two graphs, and the tensors that they read and write. Making it leaves no trace in the run."""

    def __init__(self, backbone: nn.Module, images: Tensor, stream: torch.cuda.Stream) -> None:
        learning = {name: p for name, p in backbone.named_parameters() if p.requires_grad}
        self.parameters, self.images, self.batches = list(learning.values()), images.clone(), 0
        # Stand-ins on the same memory keep the capture's stream away from the real ones' gradient hooks.
        stand_ins: dict[str, Tensor] = {name: nn.Parameter(p.detach()) for name, p in learning.items()}
        mixed = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def forward() -> Tensor:
            with torch.autocast("cuda", *mixed, cache_enabled=False):
                return torch.func.functional_call(backbone, stand_ins, (self.images,))

        def backward(output: Tensor, upstream: Tensor) -> tuple[Tensor, ...]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(output, list(stand_ins.values()), upstream, materialize_grads=True)

        statistics = [(buffer, buffer.clone()) for buffer in backbone.buffers()]
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # The loader's thread goes on pinning memory, which a capture's usual mode forbids.
        options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
        with torch.random.fork_rng([images.device]):
            with torch.cuda.stream(stream):
                for _ in range(_REHEARSALS):
                    output = forward()
                    self.upstream = torch.zeros_like(output)
                    backward(output, self.upstream)
            with torch.cuda.graph(self.forward, **options):
                output = forward()
            with torch.cuda.graph(self.backward, self.forward.pool(), **options):
                self.gradients = backward(output, self.upstream)
        self.output = output.detach()
        torch.cuda.current_stream().wait_stream(stream)
        for buffer, before in statistics:
            buffer.copy_(before)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: _Capture, images: Tensor, *parameters: Tensor) -> Tensor:
        capture.images.copy_(images)
        capture.forward.replay()
        capture.batches += 1
        ctx.capture, ctx.batch = capture, capture.batches
        return capture.output.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        capture = ctx.capture
        if ctx.batch != capture.batches:
            raise RuntimeError("CUDA graphs keep only the latest batch's activations. Set cuda_graphs=false.")
        capture.upstream.copy_(upstream)
        capture.backward.replay()
        return None, None, *torch._foreach_mul(capture.gradients, 1)  # copies, in a few launches
