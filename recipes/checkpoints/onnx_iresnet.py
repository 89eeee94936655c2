"""Take an IResNet's weights out of an ONNX graph, by following it from the output back to the input."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from fulgurite.models.iresnet import BLOCKS_PER_STAGE

_EPS = 1e-5  # of torch's BatchNorm
_SHAPING = ("Identity", "Dropout", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")
_WIDTHS = (64, 128, 256, 512)

Weights = dict[str, np.ndarray]


class NotAnIResNetError(Exception):
    """The message says where the graph departs from one."""


class Graph:
    """Looks up what gives each value, passing over the nodes that only reshape or cast."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes, self.output = graph.node, graph.output[0].name
        self._producers = {name: node for node in graph.node for name in node.output}
        self._constants = {weight.name: weight for weight in graph.initializer}
        self._constants |= {
            node.output[0]: node.attribute[0].t
            for node in graph.node
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }

    def origin(self, value: str) -> str:
        while (node := self._producers.get(value)) and node.op_type in _SHAPING:
            value = node.input[0]
        return value

    def producer(self, value: str, *kinds: str) -> Any:
        """The node that gives the value, if it is of one of these kinds."""
        node = self._producers.get(self.origin(value))
        return node if node and node.op_type in kinds else None

    def require(self, value: str, *kinds: str) -> Any:
        if node := self.producer(value, *kinds):
            return node
        found = self._producers.get(self.origin(value))
        raise NotAnIResNetError(f"it has {found.op_type if found else 'its input'} in place of a {kinds[0]}")

    def is_constant(self, value: str) -> bool:
        return self.origin(value) in self._constants

    def constant(self, value: str) -> np.ndarray:
        if not self.is_constant(value):
            raise NotAnIResNetError("it computes its weights, as a quantised model does")
        return numpy_helper.to_array(self._constants[self.origin(value)]).astype(np.float32)

    def kernel_shapes(self) -> list[tuple[int, ...]]:
        """Those of the convolutions, in order."""
        kernels = (self.origin(node.input[1]) for node in self.nodes if node.op_type == "Conv")
        return [tuple(self._constants[name].dims) for name in kernels if name in self._constants]

    def starts_with_a_convolution(self) -> bool:
        """Whether the first one takes the input as it is."""
        first = next((node for node in self.nodes if node.op_type == "Conv"), None)
        return first is not None and self.origin(first.input[0]) not in self._producers

    def inner_normalization(self) -> tuple[float, float] | None:
        """The shift and the scale, if the graph starts with (input − shift) × scale."""
        scaling = next((node for node in self.nodes if node.op_type == "Mul"), None)
        shifting = self.producer(scaling.input[0], "Sub") if scaling else None
        if not (scaling and shifting) or self.origin(shifting.input[0]) in self._producers:
            return None
        operands = filter(self.is_constant, (shifting.input[1], scaling.input[1]))
        numbers = [np.unique(self.constant(operand)) for operand in operands]
        return (numbers[0].item(), numbers[1].item()) if list(map(len, numbers)) == [1, 1] else None


def iresnet_depth(graph: Graph) -> int | None:
    """The depth of the IResNet that has exactly the graph's convolutions."""
    found = Counter(graph.kernel_shapes())
    for depth, blocks in BLOCKS_PER_STAGE.items():
        shapes = [(64, 3, 3, 3)]
        for inputs, width, count in zip((64, *_WIDTHS), _WIDTHS, blocks, strict=False):
            shapes += [
                (width, inputs, 1, 1),
                (width, inputs, 3, 3),
                *[(width, width, 3, 3)] * (2 * count - 1),
            ]
        if found == Counter(shapes):
            return depth
    return None


def iresnet_weights(graph: Graph, depth: int) -> dict[str, Tensor]:
    """The state dict. A norm that was folded into the layer before it comes back as one that only shifts."""
    weights: Weights = {}
    value = graph.output
    if unit := graph.producer(value, "Div", "LpNormalization"):  # the length makes no difference
        value = unit.input[0]
    value = _linear(graph, value, weights)
    value = _norm(graph, value, "bn2", 512, weights)
    for stage in (4, 3, 2, 1):
        for block in reversed(range(BLOCKS_PER_STAGE[depth][stage - 1])):
            value = _block(graph, value, f"layer{stage}.{block}.", block == 0, weights)
    _conv_and_norm(graph, _prelu(graph, value, "prelu", 64, weights), "conv1", "bn1", weights)
    return {name: torch.from_numpy(np.array(weight)) for name, weight in weights.items()}


def _block(graph: Graph, value: str, name: str, downsamples: bool, weights: Weights) -> str:
    residual, shortcut = graph.require(value, "Add").input
    norm = graph.producer(residual, "BatchNormalization")
    conv = graph.producer(norm.input[0] if norm else residual, "Conv")
    if not conv or graph.constant(conv.input[1]).shape[-1] == 1:
        residual, shortcut = shortcut, residual
    if downsamples:
        _conv_and_norm(graph, shortcut, f"{name}downsample.0", f"{name}downsample.1", weights)
    value = _conv_and_norm(graph, residual, f"{name}conv2", f"{name}bn3", weights)
    value = _prelu(graph, value, f"{name}prelu", len(weights[f"{name}conv2.weight"]), weights)
    value = _conv_and_norm(graph, value, f"{name}conv1", f"{name}bn2", weights)
    return _norm(graph, value, f"{name}bn1", weights[f"{name}conv1.weight"].shape[1], weights)


def _conv_and_norm(graph: Graph, value: str, conv: str, norm: str, weights: Weights) -> str:
    norm_node = graph.producer(value, "BatchNormalization")
    node = graph.require(norm_node.input[0] if norm_node else value, "Conv")
    weights[f"{conv}.weight"] = kernel = graph.constant(node.input[1])
    _norm(graph, value, norm, len(kernel), weights)
    if len(node.input) > 2 and node.input[2]:
        weights[f"{norm}.running_mean"] -= graph.constant(node.input[2])
    return node.input[0]


def _linear(graph: Graph, value: str, weights: Weights) -> str:
    norm = graph.producer(value, "BatchNormalization")
    node = graph.require(norm.input[0] if norm else value, "Gemm", "MatMul", "Add")
    biases = [name for name in node.input[2:] if name]
    if node.op_type == "Add":
        product, bias = sorted(node.input, key=graph.is_constant)
        node, biases = graph.require(product, "MatMul"), [bias]
    matrix = graph.constant(node.input[1])
    weights["fc.weight"] = matrix = matrix if _attribute(node, "transB", 0) else matrix.T
    weights["fc.bias"] = graph.constant(biases[0]).ravel() if biases else np.zeros(len(matrix), np.float32)
    _norm(graph, value, "features", len(matrix), weights)
    return node.input[0]


def _norm(graph: Graph, value: str, name: str, width: int, weights: Weights) -> str:
    """Where there is no norm, one that changes nothing."""
    numbers = [np.full(width, number, np.float32) for number in (1, 0, 0, 1 - _EPS)]
    if node := graph.producer(value, "BatchNormalization"):
        value, numbers = node.input[0], [graph.constant(each).ravel() for each in node.input[1:5]]
        numbers[3] += np.float32(_attribute(node, "epsilon", _EPS)) - np.float32(_EPS)
    for key, each in zip(("weight", "bias", "running_mean", "running_var"), numbers, strict=True):
        weights[f"{name}.{key}"] = each
    weights[f"{name}.num_batches_tracked"] = np.array(0)
    return value


def _prelu(graph: Graph, value: str, name: str, width: int, weights: Weights) -> str:
    node = graph.require(value, "PRelu")
    weights[f"{name}.weight"] = np.broadcast_to(graph.constant(node.input[1]).ravel(), width)
    return node.input[0]


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _folded_norms(backbone: nn.Module) -> list[Any]:
    """The norms that :func:`iresnet_weights` made up, which have no statistics of any data."""
    norms = (module for module in backbone.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d))
    return [norm for norm in norms if norm.running_var is not None and (norm.running_var == 1 - _EPS).all()]


@torch.no_grad()
def unfold_norms(backbone: nn.Module, images: Tensor) -> None:
    """Give the folded norms the statistics of these images, and the scale and bias that undo the change.

    The network computes what it did. Otherwise it would lose all its scales at the first training step that
    normalises by the batch.
    """

    def restate(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), dim=1, correction=0)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += gain * (mean - norm.running_mean)
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean, norm.running_var = mean, variance

    hooks = [norm.register_forward_pre_hook(restate) for norm in _folded_norms(backbone)]
    backbone.eval()(images)
    backbone.train()
    for hook in hooks:
        hook.remove()
