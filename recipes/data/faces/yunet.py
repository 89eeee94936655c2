"""The face detector YuNet (Wu, Peng and Yu, 2023), as OpenCV runs it, and where its file comes from."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ...errors import UserError
from ...system.hub import HubError, fetch, sha256_of
from ..lfs import refuse_lfs_pointer

VARIABLE = "FULGURITE_FACE_DETECTOR"
REPOSITORY, FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
_CURE = f"Set {VARIABLE} to a copy of {FILE}, from https://huggingface.co/{REPOSITORY}."
_MAX_BYTES = 2**26
_MIN_SCORE = 0.4


class YuNet:
    """The network in ``file``. Each thread has its own copy."""

    def __init__(self, file: Path) -> None:
        self.file, self._local = file, threading.local()
        try:
            if file.stat().st_size > _MAX_BYTES:
                raise UserError(f"{file} is too large to be the face detector.\n{_CURE}")
            self.checksum = sha256_of(file)
        except OSError as error:
            raise UserError(f"Cannot read the face detector {file}: {error.strerror}.\n{_CURE}") from None
        refuse_lfs_pointer(file)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """A row for each face in RGB ``[H, W, 3]``: x, y, width, height, five points and the score."""
        try:
            if not hasattr(self._local, "network"):
                self._local.network = self._create()
            self._local.network.setInputSize(pixels.shape[1::-1])
            rows = self._local.network.detect(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1]
        except cv2.error as error:
            if error.code == cv2.Error.StsNoMem:
                raise MemoryError from error
            raise UserError(f"{self.file} is damaged, or is not the face detector YuNet.\n{_CURE}") from error
        return np.empty((0, 15)) if rows is None else rows[np.isfinite(rows).all(1)].astype(np.float64)

    def _create(self) -> Any:
        log = cv2.utils.logging  # OpenCV 5 warns about a setting of its own
        level = log.getLogLevel()
        log.setLogLevel(log.LOG_LEVEL_SILENT)
        try:
            return cv2.FaceDetectorYN.create(str(self.file), "", (32, 32), _MIN_SCORE)
        finally:
            log.setLogLevel(level)


def detector() -> YuNet:
    """The file that ``FULGURITE_FACE_DETECTOR`` names, or else the Hub's, which is downloaded once."""
    return _open(os.environ.get(VARIABLE, ""))


def is_at_hand() -> bool:
    """Whether ``detector`` works without a download."""
    from huggingface_hub import try_to_load_from_cache

    try:
        is_there = os.environ.get(VARIABLE) or isinstance(try_to_load_from_cache(REPOSITORY, FILE), str)
        return bool(is_there and detector())
    except UserError:
        return False


@functools.cache
def _open(named: str) -> YuNet:
    network = YuNet(Path(named).expanduser().absolute() if named else _download())
    network(np.zeros((32, 32, 3), np.uint8))  # a wrong file fails here, and not in a worker
    return network


def _download() -> Path:
    try:
        return fetch(REPOSITORY, FILE, SHA256)
    except HubError as error:
        raise UserError(
            f"Cannot download the face detector: {error}\n{_CURE}\n"
            "To take the images as they are, add data.align=false."
        ) from error
