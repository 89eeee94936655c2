"""Decide whose messages reach the terminal during a run."""

import functools
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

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
    ours = logging.getLogger("fulgurite")
    with warnings.catch_warnings(), ExitStack() as undo:
        ours.addHandler(handler := _AboveTheBar())
        undo.callback(ours.removeHandler, handler)
        warn_once = functools.cache(ours.warning)
        warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
        warnings.simplefilter("ignore", PossibleUserWarning)
        for pattern in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        for logger in map(logging.getLogger, _LEVELS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(_LEVELS[logger.name])
        undo.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False  # on a full disk, each line of wandb's debug log prints a traceback
        yield
