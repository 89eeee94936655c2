"""An ONNX file as an embedding network, which onnxruntime runs."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..errors import UserError
from ..system.out_of_memory import is_out_of_memory

log = logging.getLogger(__name__)

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_DTYPES = {"tensor(float)": "f4", "tensor(float16)": "f2", "tensor(double)": "f8", "tensor(uint8)": "u1"}
_MIN_WIDTH = 8  # fewer numbers are a norm, a score or an age
_LANDMARKS = ((192, 192, 212), (192, 192, 3309))  # the input and output of two models in insightface's packs
_IMAGES_A_THREAD = 4  # more at once fall out of the cache, and take a third longer
_MAX_DRIFT = 0.5  # between one image's unit embeddings; dynamic quantisation moves them by up to 0.1 or so
_LUMA = (0.299, 0.587, 0.114)


class OnnxEmbedder(nn.Module):
    """Map normalised RGB images ``[B, 3, H, W]`` to ``[B, embedding_size]``, in whatever form the file takes.

    Attributes:
        size: The ``(H, W)`` that the file states. None if it leaves them open.
        takes_bytes, takes_grey: What its input's type and shape tell.
        bgr: Whether the colours are reversed for it.
        embedding_size: Set by :meth:`try_out`.
        digest: Of the file and its weights. It is all of the state dict, and tells the device.

    Raises:
        UserError: The file cannot be run, or takes anything but one batch of images.
    """

    digest: Tensor

    def __init__(self, path: Path, model: onnx.ModelProto) -> None:
        super().__init__()
        self.path, self.bgr, self.embedding_size = path, False, 0
        digest = hashlib.sha256(path.read_bytes())
        for weight in model.graph.initializer:  # which may be from another file
            digest.update(weight.raw_data)
        self.register_buffer("digest", torch.tensor(list(digest.digest()), dtype=torch.uint8))
        self._source = _without_weights_as_inputs(model) or path
        self._opened_for: tuple[int, torch.device] | None = None
        inputs = self._session().get_inputs()
        stated = inputs[0].shape if len(inputs) == 1 else []
        shape = [side if isinstance(side, int) and side > 0 else None for side in stated]
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise self._no_embedder(f"it takes {_listed(inputs)}, not one batch of images")
        if inputs[0].type not in _DTYPES:
            raise self._no_embedder(f"it takes a {inputs[0].type}, not pixels")
        self._input, self._dtype, self._output = inputs[0].name, _DTYPES[inputs[0].type], ""
        self._channels_last = shape[1] not in (1, 3)
        self._batch, channels, height, width = (
            shape[axis] for axis in ((0, 3, 1, 2) if self._channels_last else range(4))
        )
        self.size = (height, width) if height and width else None
        self.takes_bytes, self.takes_grey = self._dtype == "u1", channels == 1

    def takes(self, size: tuple[int, int]) -> bool:
        with suppress(UserError):
            return bool(self._run(torch.zeros(self._batch or 1, 3, *size), None))
        return False

    def try_out(self, size: tuple[int, int]) -> None:
        """Find the output that is the embedding, or refuse a file that has none."""
        generator = torch.Generator().manual_seed(0)
        images = torch.rand(self._batch or 2, 3, *size, generator=generator)
        try:
            answers = self._run(images, None)
        except UserError:
            answers = []
        if not self._batch and not any(np.shape(answer)[:1] == (2,) for answer in answers):
            self._batch, images = 1, images[:1]  # many files claim a free batch, and reshape to one of 1
        outputs = self._session().get_outputs()
        answers = answers if len(images) > 1 and answers else self._run(images, None)
        vectors = {
            output.name: answer.reshape(len(images), -1)
            for output, answer in zip(outputs, answers, strict=True)
            if _is_a_vector_each(answer, len(images))
        }
        if not vectors:
            raise self._no_embedder(f"it gives {_listed(outputs)}, not a vector for each image")
        names = [name for name, rows in vectors.items() if not _are_probabilities(rows)]
        if not names:
            raise self._no_embedder("it gives the probabilities of classes")
        for word in ("embedding", "emb", "feat"):
            names = [name for name in names if word in name.lower()] or names
        if len(names) != 1:
            raise UserError(
                f"{self.path} gives {_listed(outputs)}, and more than one could be the embedding.\n"
                "Export it with that output alone, or name that one 'embedding'."
            )
        self._output, self.embedding_size = names[0], vectors[names[0]].shape[1]
        if (*size, self.embedding_size) in _LANDMARKS:
            raise self._no_embedder("it gives the landmarks of a face")
        images[1:] = 1 - images[1:]
        first, again = torch.from_numpy(vectors[self._output]).float(), self(images)
        if normalize(first[:1]).dist(normalize(again[:1])) > _MAX_DRIFT:
            raise UserError(
                f"{self.path} embeds one image differently each time, as dropout and BatchNorm do in "
                "training.\nCall the model's eval(), and export it again."
            )

    def forward(self, images: Tensor) -> Tensor:
        on_gpu = _CUDA in self._session().get_providers()
        step = self._batch or max(_IMAGES_A_THREAD * torch.get_num_threads(), len(images) * on_gpu)
        rows = [torch.empty(0, self.embedding_size)]
        for start in range(0, len(images), step):
            part = images[start : start + step].float().cpu()
            size = self._batch or len(part)
            full = torch.cat([part, part[:1].expand(size - len(part), -1, -1, -1)])
            (answer,) = self._run(full, [self._output])
            rows.append(torch.from_numpy(answer).float().reshape(size, -1)[: len(part)])
        return torch.cat(rows).to(images.device)

    def _run(self, images: Tensor, outputs: list[str] | None) -> list[Any]:
        shape = list(images.shape)
        if self.takes_grey:
            images = (images * torch.tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
        images = images.flip(1) if self.bgr else images
        images = images.round().clamp(0, 255) if self.takes_bytes else images
        images = images.permute(0, 2, 3, 1) if self._channels_last else images
        feed = {self._input: np.ascontiguousarray(images.numpy(force=True), self._dtype)}
        session = self._session()
        try:
            return session.run(outputs, feed)
        except Exception as error:  # onnxruntime's have no common base
            if is_out_of_memory(error):
                raise
            cure = "Set data.image_size to the size that it was trained on."
            if self.size:
                cure = "That is the size that it states. Lower data.batch_size, or export the file again."
            raise UserError(
                f"{self.path} cannot take images of shape {shape}: {_reason(error)}\n{cure}"
            ) from error

    def _session(self) -> Any:
        """It follows torch's threads and the module's device, which a job sets after the file is opened."""
        threads, device = torch.get_num_threads(), self.digest.device
        if self._opened_for != (threads, device):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = threads, 4
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoders need cores
            try:
                self._open = onnxruntime.InferenceSession(self._source, options, _providers(device))
            except Exception as error:
                raise UserError(
                    f"onnxruntime cannot open {self.path}: {_reason(error)}\n"
                    "Copy or export the file again, or upgrade onnxruntime."
                ) from error
            self._opened_for = threads, device
            if device.type == "cuda" and _CUDA not in self._open.get_providers():
                log.warning("%s runs on the CPU. The GPU takes a working onnxruntime-gpu.", self.path.name)
        return self._open

    def _no_embedder(self, reason: str) -> UserError:
        return UserError(
            f"{self.path} is no embedder: {reason}.\n"
            "Give a recognition model, such as w600k_r50.onnx of an insightface pack, or checkpoint=sface."
        )


def _providers(device: torch.device) -> list[Any]:
    if device.type != "cuda" or _CUDA not in onnxruntime.get_available_providers():
        return [_CPU]
    # By default it would time every convolution anew for each size of batch.
    return [(_CUDA, {"device_id": device.index, "cudnn_conv_algo_search": "HEURISTIC"}), _CPU]


def _without_weights_as_inputs(model: onnx.ModelProto) -> bytes | None:
    """The model, if it had such inputs, as MXNet's have. They keep onnxruntime from folding the norms."""
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [port for port in model.graph.input if port.name not in weights]
    if len(inputs) == len(model.graph.input) or model.ir_version < 4:
        return None
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    return model.SerializeToString()


def _is_a_vector_each(answer: Any, count: int) -> bool:
    if not isinstance(answer, np.ndarray) or answer.dtype.kind != "f":
        return False
    shape = list(answer.shape[1:] if answer.shape[:1] == (count,) else answer.shape if count == 1 else ())
    is_one_long_side = sum(side > 1 for side in shape) == 1 and max(shape) >= _MIN_WIDTH
    return is_one_long_side and shape[-1] > 1 if len(shape) == 2 else is_one_long_side  # [anchors, 1] is none


def _are_probabilities(rows: np.ndarray) -> bool:
    return bool(rows.min() >= 0 and abs(rows.sum(1) - 1).max() < 0.01)


def _listed(ports: list[Any]) -> str:
    shown = [
        f"{port.name[:40]} {[side or '?' for side in port.shape]}".replace("'", "") for port in ports[:3]
    ]
    return (", ".join(shown) or "nothing") + f" and {len(ports) - 3} more" * (len(ports) > 3)


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
