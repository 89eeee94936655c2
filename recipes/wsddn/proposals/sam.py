"""Make proposals with Segment Anything 2: the boxes of the masks that a grid of points prompts."""

import itertools
import json
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import nms
from tqdm import tqdm

from fulgurite.data.images.decode import UnreadableImageError, decode_upright

from ...config.overrides import expand_home
from ..model.hub import CONFIG, WEIGHTS, loading, model_file
from ..model.trunk import Trunk
from ..photos import Photo
from .cache import Cached, Keep, Made

_GPU_SIDE, _CPU_SIDE = 768, 384
_GPU_GRID, _CPU_GRID = 16, 12  # points a side
_GPU_BATCH = 8  # photos that go through the image encoder together
_SIDE_STEP = 32  # the encoder's windows must tile the image
# Prompts that go through the mask decoder together, at the default sides. A CPU's must fit in its caches.
_GPU_PROMPTS, _CPU_PROMPTS = 256, 12
_MIN_BOX, _MIN_CONFIDENCE, _DUPLICATE_IOU = 0.012, 0.03, 0.9


class SegmentAnything:
    """Gives each photo ``[R, 5]``: whole-numbered corners, and how sure SAM is of the mask, from 0 to 1.

    Args:
        model: SAM 2 or 2.1 on the Hub, or a folder in its layout.
        side: Photos are stretched to a square of about this. None chooses by the ``device``.
        grid: Points a side, likewise.
        workers: Threads that decode.
    """

    name = "Segment Anything"

    def __init__(
        self, model: str, side: int | None, grid: int | None, device: torch.device, workers: int
    ) -> None:
        self.on_gpu = on_gpu = device.type == "cuda"
        self._side = max(1, round((side or (_GPU_SIDE if on_gpu else _CPU_SIDE)) / _SIDE_STEP)) * _SIDE_STEP
        self._grid = grid or (_GPU_GRID if on_gpu else _CPU_GRID)
        pixels = _GPU_PROMPTS * _GPU_SIDE**2 if on_gpu else _CPU_PROMPTS * _CPU_SIDE**2
        self._prompts = max(1, pixels // self._side**2)
        self._model, self._workers, self._batch_size = model, max(1, workers), _GPU_BATCH if on_gpu else 1
        self._device, self._dtype = device if on_gpu else torch.device("cpu"), torch.float32
        if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False):
            self._dtype = torch.bfloat16
        folder = expand_home(model)
        self.settings = f"sam {folder.resolve() if folder.is_dir() else model} {self._side} {self._grid}"
        self._sam: Any = None

    def prepare(self) -> None:
        if self._sam is None:
            with torch.random.fork_rng(devices=[]):  # a run draws the same whether or not the cache has all
                self._sam = _load(self._model, self._side).to(self._device, self._dtype).eval()

    def propose(self, photos: Sequence[Photo], cached: Cached, keep: Keep) -> Generator[Made]:
        def read(photo: Photo) -> np.ndarray | UnreadableImageError:
            """Its proposals if another process has made them, else its pixels."""
            if (boxes := cached(photo)) is not None:
                return boxes
            try:
                image = decode_upright(str(photo.path), (self._side, self._side))
            except UnreadableImageError as error:
                return error
            return np.asarray(image.resize((self._side, self._side), Image.Resampling.BILINEAR))

        batches = [
            photos[start : start + self._batch_size] for start in range(0, len(photos), self._batch_size)
        ]
        progress = tqdm(total=len(photos), desc="Proposing", unit="image", delay=0.5, leave=False)
        # Decoding changes the warnings' filters, which threads restore out of turn.
        with warnings.catch_warnings(), ThreadPoolExecutor(self._workers) as pool, progress:
            # Each is decoded while the one before it is segmented.
            reading = (pool.map(read, batch) for batch in [*batches, []])
            for batch, (ready, _) in zip(batches, itertools.pairwise(reading), strict=True):
                results = list(ready)
                places = [at for at, x in enumerate(results) if isinstance(x, np.ndarray) and x.ndim == 3]
                for place, rows in zip(places, self._segment([results[at] for at in places]), strict=True):
                    results[place] = boxes = _best_boxes(rows, batch[place].size)
                    keep(batch[place], boxes)
                progress.update(len(batch))
                yield from results

    @torch.inference_mode()
    def _segment(self, images: list[Any]) -> list[Tensor]:
        """Each image's :func:`boxes_of_masks`, on the CPU."""
        if not images:
            return []
        # Always a whole batch, so that a photo's bits do not depend on how many are left.
        pixels = torch.from_numpy(np.stack((images * self._batch_size)[: self._batch_size])).to(self._device)
        mean, std = (torch.tensor(values, device=self._device) for values in (Trunk.mean, Trunk.std))
        normalised = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).to(self._dtype).contiguous()
        levels = self._sam.get_image_embeddings(normalised)
        axis = (torch.arange(self._grid, device=self._device) + 0.5) * (self._side / self._grid)
        points = torch.cartesian_prod(axis, axis)[None, :, None].to(self._dtype)
        rows = []
        for place in range(len(images)):
            embeddings = [level[place, None].contiguous() for level in levels]
            for some in points.split(self._prompts, 1):
                output = self._sam(image_embeddings=embeddings, input_points=some, multimask_output=True)
                rows.append(boxes_of_masks(output.pred_masks[0].flatten(0, 1), output.iou_scores.flatten()))
        return list(torch.cat(rows).cpu().chunk(len(images)))


def boxes_of_masks(logits: Tensor, predicted_iou: Tensor) -> Tensor:
    """Rows of x1, y1, x2, y2 as fractions, and a confidence, for masks' ``logits`` ``[M, side, side]``.

    The confidence is the IoU that SAM predicts, lowered for a mask that changes with its threshold or fills
    little of its box. Rows and columns with only specks are left out of the box.
    """
    side, inside = logits.shape[2], logits > 0
    counts = torch.stack([inside.sum(axis, dtype=torch.int16) for axis in (1, 2)], 1)  # [M, x or y, side]
    filled = (counts > side // 128).byte()
    low, high = filled.argmax(2), side - filled.flip(2).argmax(2)
    core, rim = ((logits > level).sum(2, dtype=torch.int16).sum(1) for level in (1, -1))
    fill = (counts[:, 0].sum(1) / (high - low).prod(1)).clamp_max(1)
    confidence = predicted_iou.float() * (core / rim.clamp_min(1)) ** 0.5 * fill**0.3 * filled.amax(2).amin(1)
    return torch.cat([low / side, high / side, confidence[:, None]], 1)


def _best_boxes(rows: Tensor, size: tuple[int, int]) -> np.ndarray:
    """Drop the tiny, the doubtful and the repeated, and go to the photo's pixels."""
    rows = rows[((rows[:, 2:4] - rows[:, :2]).amin(1) >= _MIN_BOX) & (rows[:, 4] >= _MIN_CONFIDENCE)]
    best = rows[nms(rows[:, :4], rows[:, 4], _DUPLICATE_IOU)].numpy()
    best[:, :4] = (best[:, :4] * (size[::-1] * 2)).round()
    return best


def _load(name: str, side: int) -> Any:
    with loading("propose.name", name, "\nOr do without: propose.method=selective_search."):
        stated = json.loads(model_file(name, CONFIG).read_bytes())
        if stated.get("model_type") not in ("sam2", "sam2_video"):
            raise ValueError("it is not SAM 2 or 2.1")
        folder = model_file(name, WEIGHTS).parent
        from transformers import Sam2Config, Sam2Model, logging

        config: Any = Sam2Config(**{key: stated[key] for key in Sam2Config.sub_configs})
        config.prompt_encoder_config.image_size = side
        config.vision_config.backbone_feature_sizes = [[side // stride] * 2 for stride in (4, 8, 16)]
        verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()  # it would list the weights for video, which go unused
        logging.disable_progress_bar()
        try:
            loaded: Any = Sam2Model.from_pretrained(
                folder, config=config, use_safetensors=True, output_loading_info=True
            )
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()
        if missing := sorted(loaded[1]["missing_keys"]):
            raise ValueError(f"its weights lack {missing[0]}")
        return loaded[0]
