"""ONNX files, written node by node."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from .references import R18


class Builder:
    def __init__(self):
        self.nodes, self.weights, self.rng = [], [], np.random.default_rng(0)

    def node(self, kind, *inputs, name=None, **attributes):
        """An input that is no name becomes a weight."""
        names = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        name = name or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def weight(self, array):
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape):
        return (self.rng.random(shape, np.float32) - 0.5) * (
            3 / np.prod(shape[1:]) ** 0.5 if shape[1:] else 0.2
        )

    def save(self, path, shape, outputs, dtype=onnx.TensorProto.FLOAT, weights_as_inputs=False):
        inputs = [helper.make_tensor_value_info("data", dtype, shape)]
        for weight in self.weights if weights_as_inputs else []:
            inputs.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        ports = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "graph", inputs, ports, self.weights)
        onnx.save(helper.make_model(graph, ir_version=6, opset_imports=[helper.make_opsetid("", 11)]), path)
        return path


def linear_model(path, shape=("n", 3, 13, 11), *, start=None, end=None, width=9, **options):
    """Flattens the image and multiplies it by the matrix that is returned. The hooks add nodes."""
    b = Builder()
    matrix = b.random(width, int(np.prod(shape[1:]))).T
    x = b.node("MatMul", b.node("Flatten", start(b, "data") if start else "data"), matrix)
    b.save(path, shape, end(b, x) if end else [x], **options)
    return matrix


def iresnet(path, size, *, folded=False, from_mxnet=False, last_stride=2):
    b = Builder()

    def norm(x, width):
        numbers = [b.random(width) + offset for offset in (1, 0, 0, 1)]
        return b.node("BatchNormalization", x, *numbers, epsilon=0.01 if from_mxnet else 1e-5)

    def conv(x, inputs, width, side, stride=1):
        weights = [b.random(width, inputs, side, side), *([b.random(width)] if folded else [])]
        x = b.node("Conv", x, *weights, strides=[stride] * 2, pads=[side // 2] * 4)
        return x if folded else norm(x, width)

    def prelu(x, width):
        return b.node("PRelu", x, b.node("Unsqueeze", b.random(width), axes=[1, 2]))

    x = b.node("Mul", b.node("Sub", "data", [127.5]), [1 / 128]) if from_mxnet else "data"
    x = prelu(conv(x, 3, 64, 3), 64)
    for inputs, width, stride in R18:
        downsamples, stride = stride > 1, last_stride if (inputs, width) == (256, 512) else stride
        y = conv(prelu(conv(norm(x, inputs), inputs, width, 3), width), width, width, 3, stride)
        sides = [y, conv(x, inputs, width, 1, stride) if downsamples else x]
        x = b.node("Add", *(sides[::-1] if from_mxnet else sides))
    x, matrix = b.node("Flatten", norm(x, 512)), b.random(10, 512 * (-(-size // (8 * last_stride))) ** 2)
    if folded:
        x = b.node("Add", b.random(10), b.node("MatMul", x, matrix.T))
    else:
        x = norm(b.node("Gemm", x, matrix, b.random(10), transB=1), 10)
    return b.save(path, [1, 3, size, size], [x], weights_as_inputs=from_mxnet)


def run(path, images):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"data": image[None].numpy()})[0] for image in images])
