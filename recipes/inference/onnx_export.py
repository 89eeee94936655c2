"""Export a module as one ONNX file, and check onnxruntime's outputs against torch's."""

import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from onnx.utils import Extractor
from torch import Tensor, nn

from ..config.planning import Plan
from ..errors import UserError
from . import onnx_detection_ops, onnx_roi_ops

log = logging.getLogger(__name__)

MODEL, DESCRIPTION = "model.onnx", "model.json"
_OLDEST_OPSET, _TORCH_OPSET = 11, 18  # that of arcface_torch's files, and the one that torch translates to
# Since opset 11 these have only gained types, and attributes that they can do without here.
_UNCHANGED = {"Add", "BatchNormalization", "Conv", "Flatten", "Gemm", "MatMul", "PRelu", "Relu", "Reshape"}
_LATER_ATTRIBUTES = ("training_mode", "allowzero")
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_TOLERANCE = 1e-3  # of an output's largest value; float32's rounding comes to about 1e-5
_CANNOT_RUN = "onnxruntime cannot run the exported model"

ExampleInputs = Sequence[Tensor]


class Part(NamedTuple):
    """A graph from some of its values to others, and what it must give.

    Attributes:
        examples: Inputs, which should differ on every free axis.
        reference: Gives the outputs that it must reproduce.
        tolerance: Of an output's largest value.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    examples: Sequence[ExampleInputs]
    reference: Callable[..., Sequence[Tensor]]
    tolerance: float = _TOLERANCE


def checked_opset(plan: Plan) -> int | None:
    opset, newest = plan.config["opset"], onnx.defs.onnx_opset_version()
    if opset is not None and not _OLDEST_OPSET <= opset <= newest:
        raise UserError(f"opset={opset} must be a whole number from {_OLDEST_OPSET} to {newest}, or null.")
    return opset


def export_images_model(
    module: nn.Module, file: Path, opset: int | None, size: tuple[int, int], output: str
) -> dict[str, Any]:
    """Export a module of normalised images ``[batch, 3, H, W]``, with one output."""
    generator = torch.Generator().manual_seed(0)
    examples = [[torch.rand(batch, 3, *size, generator=generator) * 2 - 1] for batch in (2, 1, 5)]
    whole = Part(["data"], [output], examples, lambda x: [module(x)])
    return export_model(module, file, opset, {"data": {0: "batch"}}, [output], [whole])


@torch.no_grad()
def export_model(
    module: nn.Module,
    file: Path,
    opset: int | None,
    inputs: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
    parts: Sequence[Part],
) -> dict[str, Any]:
    """Write and check the file, and describe it.

    Args:
        module: On the CPU, in float32. It gives the ``outputs``, and then the parts' other ones.
        file: To write.
        opset: None takes the oldest that the graph is sure to suit.
        inputs: Each input's name, and the names of its free axes.
        outputs: Their names.
        parts: To check: the whole graph, or its pieces in order. The first example is traced.
    """
    if (size := sum(weight.nbytes for weight in module.state_dict().values())) > _MAX_BYTES:
        raise UserError(f"The weights take {size / 2**30:.1f} GiB, and one ONNX file holds under 2.")
    log.info("Translating to ONNX.")
    examples, cuts = parts[0].examples, [name for part in parts[:-1] for name in part.outputs]
    model = _translate(module.eval(), examples[0], inputs, [*outputs, *cuts], opset or _TORCH_OPSET)
    opset = _make_portable(model, opset)
    model.graph.value_info.extend(model.graph.output[len(outputs) :])
    del model.graph.output[len(outputs) :]
    pieces = [_piece(model, part) for part in parts] if cuts else []
    onnx.save(model, file)
    about = {"file": file.name, "opset": opset, "ir_version": model.ir_version}
    del model
    with _as_user_error(_CANNOT_RUN):
        session = _session(file)
        sessions = [_session(piece) for piece in pieces] or [session]
        if cuts:  # the pieces must run together too
            _run(session, inputs, examples[-1])
    error = max(_check(*pair) for pair in zip(sessions, parts, strict=True))
    batches = sorted({len(example[0]) for example in examples})
    log.info(
        "%s has opset %d. At batch sizes %s, onnxruntime differs from torch by %.1e.",
        *(file.name, opset, ", ".join(map(str, batches)), error),
    )
    return about | {
        "inputs": {port.name: port.shape for port in session.get_inputs()},
        "outputs": {port.name: port.shape for port in session.get_outputs()},
        "check": {"onnxruntime": onnxruntime.__version__, "batch_sizes": batches, "difference": error},
    }


def _translate(
    module: nn.Module,
    example: ExampleInputs,
    inputs: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
    opset: int,
) -> onnx.ModelProto:
    with _as_user_error("torch cannot translate this model to ONNX"), _quiet():
        program = torch.onnx.export(
            module,
            tuple(example),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=tuple(dict(axes) for axes in inputs.values()),
            opset_version=max(opset, _TORCH_OPSET),
            custom_translation_table=onnx_roi_ops.TRANSLATIONS | onnx_detection_ops.TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
        assert program
        return program.model_proto


def _make_portable(model: onnx.ModelProto, opset: int | None) -> int:
    """Lower the opset and IR version to what the graph needs, and give the opset."""
    graph = model.graph
    (standard,) = (entry for entry in model.opset_import if not entry.domain)
    newer = sorted({node.op_type for node in graph.node} - _UNCHANGED)
    if not newer and (opset or _OLDEST_OPSET) < standard.version:
        standard.version = opset or _OLDEST_OPSET
        for node in graph.node:
            for attribute in [each for each in node.attribute if each.name in _LATER_ATTRIBUTES]:
                node.attribute.remove(attribute)
    if opset not in (None, standard.version):
        raise UserError(
            f"This model cannot be written at opset={opset}, as it has nodes such as {', '.join(newer[:3])}."
            f"\nLeave opset out, for {standard.version}."
        )
    model.ir_version = onnx.helper.find_min_ir_version_for([standard])
    # torch's notes need IR version 10, and hold this machine's paths.
    parts: Iterable[Any] = (graph, *graph.node, *graph.input, *graph.output, *graph.initializer)
    for part in parts:
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    # insightface leaves pixels unnormalised if the names of the first nodes start with Sub and Mul.
    for number, node in enumerate(graph.node):
        node.name = f"node{number}_{node.op_type}"
    return standard.version


def _piece(model: onnx.ModelProto, part: Part) -> bytes:
    """The nodes and weights between the part's inputs and its outputs, as a model."""
    return Extractor(model).extract_model(list(part.inputs), list(part.outputs)).SerializeToString()


def _session(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _run(session: Any, inputs: Iterable[str], example: ExampleInputs) -> list[np.ndarray]:
    return session.run(None, {name: x.numpy() for name, x in zip(inputs, example, strict=True)})


def _check(session: Any, part: Part) -> float:
    """The largest error of any output, on any example."""
    with _as_user_error(_CANNOT_RUN):
        answers = [_run(session, part.inputs, example) for example in part.examples]
    return max(
        _difference(name, given, wanted.double().numpy(), example, part.tolerance)
        for example, answer in zip(part.examples, answers, strict=True)
        for name, given, wanted in zip(part.outputs, answer, part.reference(*example), strict=True)
    )


def _difference(
    name: str, given: np.ndarray, wanted: np.ndarray, example: ExampleInputs, tolerance: float
) -> float:
    """The largest error, relative to the largest value. Refuses one above the tolerance."""
    if not np.isfinite(wanted).all():
        raise UserError(
            f"The model's {name} is not finite. If training diverged, take an earlier checkpoint."
        )
    error = np.inf
    if given.shape == wanted.shape:
        error = float(abs(given - wanted).max()) / (float(abs(wanted).max()) or 1)
    if not error <= tolerance:
        raise UserError(
            f"For an input of {list(example[0].shape)}, onnxruntime's {name} differs from torch's by "
            f"{error:.1e} of its largest value, where {tolerance} is allowed.\nNothing was written."
        )
    return error


@contextmanager
def _as_user_error(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both libraries have many kinds, and wrap the cause in pages of advice
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(
            f"{what}: {reason}\nNothing was written. Try another opset, or newer torch and onnxruntime."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which logs its internals and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)
