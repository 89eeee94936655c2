"""Decide whose messages reach the terminal during a run."""

import functools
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
    "lightning.pytorch.profilers": logging.INFO,  # these two speak only when asked to
    "lightning.pytorch.callbacks.model_summary": logging.INFO,
}
_IRRELEVANT_WARNINGS = (
    ".*LeafSpec",  # a deprecation between Lightning and torch
    "Grad strides do not match",  # DDP on channels-last 1×1 kernels, whose layouts are the same bytes
    "Be aware that when using `ckpt_path`",  # callbacks that an override has taken away
)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(rank_zero_only, "rank", 0) == 0:
            tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def console() -> Iterator[None]:
    """Show messages and warnings once, without source lines. Hold back Lightning's tips and advice."""
    levels = {name: logging.getLogger(name).level for name in _LEVELS}
    logging.getLogger("fulgurite").addHandler(handler := _AboveTheBar())
    with warnings.catch_warnings():
        warn_once = functools.cache(logging.getLogger("fulgurite").warning)
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        warnings.simplefilter("ignore", PossibleUserWarning)
        for pattern in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for name, level in _LEVELS.items():
            logging.getLogger(name).setLevel(level)
        # On a full disk, each line of wandb's debug log would print a traceback.
        raises, logging.raiseExceptions = logging.raiseExceptions, False
        try:
            yield
        finally:
            logging.raiseExceptions = raises
            logging.getLogger("fulgurite").removeHandler(handler)
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)
