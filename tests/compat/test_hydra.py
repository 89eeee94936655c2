import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException
from omegaconf import OmegaConf

from fulgurite._compat.hydra import apply_overrides, grid, initialized, sweep


@pytest.fixture
def config_dir(tmp_path):
    (tmp_path / "app.yaml").write_text("rate: 1\nnet: {depth: 2, name: null}\n")
    return tmp_path


def test_overrides_applied_afterwards_give_what_composing_with_them_does(config_dir):
    overrides = ["rate=${net.depth}", "net.name='a,b'", "+net.sizes=[1,2]", "++net.depth=3", "+more={a:1}"]
    with initialized(config_dir):
        config, expected = hydra.compose("app"), hydra.compose("app", overrides)
    apply_overrides(config, overrides)
    assert config == expected and config.rate == 3
    for refused in ("net.width=1", "+net.depth=1"):
        with pytest.raises(ConfigCompositionException):
            apply_overrides(config, [refused])


def test_a_running_app_gets_its_hydra_back(config_dir, tmp_path_factory):
    with hydra.initialize_config_dir(str(config_dir), version_base="1.2"):
        with initialized(tmp_path_factory.mktemp("other")):
            assert str(hydra.version.getbase()) == "1.3"
        assert hydra.compose("app").rate == 1 and str(hydra.version.getbase()) == "1.2"


def test_the_sweeper_runs_the_grid_without_composing_its_jobs(config_dir, tmp_path):
    overrides, seen = ["unknown=1,2", "name='a,b',${rate}"], []

    def task(_config):
        seen.append((HydraConfig.get().job.num, OmegaConf.to_container(HydraConfig.get().overrides.task)))

    quiet = [
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
        "hydra.job.chdir=false",
        f"hydra.sweep.dir='{tmp_path}'",
    ]
    with initialized(config_dir) as loader:
        config = hydra.compose("app", quiet, return_hydra_config=True)
    sweep(config, loader, overrides, task)
    jobs = grid(OverridesParser.create().parse_overrides(overrides))
    assert len(jobs) == 4 and seen == list(enumerate(jobs))
