"""Hydra's private names. Only the recipes import this module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hydra import initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.version import VersionBase
from omegaconf import DictConfig


@contextmanager
def initialized(config_dir: Path) -> Iterator[ConfigLoader]:
    """Point Hydra at a folder of configs. A user's own Hydra app, if one is running, gets it back."""
    shared = GlobalHydra.instance()
    theirs, shared.hydra = shared.hydra, None
    their_base = VersionBase.instance().version_base
    try:
        with initialize_config_dir(str(config_dir), version_base="1.3"):
            yield GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.instance().hydra = theirs
        VersionBase.instance().version_base = their_base


def apply_overrides(config: DictConfig, overrides: Sequence[str]) -> None:
    """Set values in a config in struct mode: the last step of ``hydra.compose``, without the slow ones."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
