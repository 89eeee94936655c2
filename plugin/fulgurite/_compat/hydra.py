"""Hydra's private names. Only the recipes import this module."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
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


def grid(overrides: list[Override]) -> list[list[str]]:
    """Each job's overrides, as the basic sweeper will give them."""
    return BasicSweeper.split_arguments(overrides, None)[0]


def sweep(
    config: DictConfig, loader: ConfigLoader, overrides: Sequence[str], task: Callable[[Any], Any]
) -> None:
    """Run the sweeper and launcher of ``config.hydra``, as ``--multirun`` does, but compose no job.

    ``task`` finds its job's overrides in ``HydraConfig.get().overrides.task``.
    """
    context = HydraContext(_OverridesOnly(loader.get_search_path()), Callbacks(config))
    sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=task, config=config)
    sweeper.sweep(list(overrides))


class _OverridesOnly(ConfigLoaderImpl):
    """Hydra alone cannot compose a job whose settings come from a checkpoint."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        config.hydra.overrides.task = list(sweep_overrides)
        return config
