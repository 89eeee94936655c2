"""Decide whose messages reach the terminal during a run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.fabric.utilities.warnings import PossibleUserWarning
from tqdm import tqdm

_LEVELS = {
    "fulgurite": logging.INFO,
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
}
_IRRELEVANT_WARNINGS = (
    ".*LeafSpec",  # a deprecation between Lightning and torch
    "Grad strides do not match",  # DDP on channels-last 1×1 kernels, whose layouts are the same bytes
    "Be aware that when using `ckpt_path`",  # callbacks that an override has taken away
)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if rank_zero_only.rank == 0:
            tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def console() -> Iterator[None]:
    """Show the recipes' messages once, not once a rank. Hold back Lightning's tips and general advice."""
    levels = {name: logging.getLogger(name).level for name in _LEVELS}
    logging.getLogger("fulgurite").addHandler(handler := _AboveTheBar())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        for pattern in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name, level in _LEVELS.items():
            logging.getLogger(name).setLevel(level)
        try:
            yield
        finally:
            logging.getLogger("fulgurite").removeHandler(handler)
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
