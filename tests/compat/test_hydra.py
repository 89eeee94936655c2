import hydra
import pytest
from hydra.errors import ConfigCompositionException

from fulgurite._compat.hydra import apply_overrides, initialized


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
