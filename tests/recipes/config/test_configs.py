import inspect
import itertools
import re
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger
from omegaconf import OmegaConf

from fulgurite import Augment, MarginSoftmaxLoss
from fulgurite.recipes.config import composition, overrides, planning

OPTIONS = [(group, name) for group, names in composition.groups().items() for name in names]

FOR_DETECTION = {"cscm", "refinement", "dinov2", "resnet", "vgg16", "tiny", "wsddn", "wsddn_demo"}
FOR_DETECTION |= {"voc07_fast", "voc07_vgg16"}
COMPONENTS = [pair for pair in OPTIONS if not {"recipe", "preset", *FOR_DETECTION} & set(pair)]


def strangers_config(folder, *choices):
    """Compose from an app that knows our groups only through Hydra's search path."""
    (folder / "app.yaml").write_text("hydra:\n  searchpath: [pkg://fulgurite.configs]\n")
    with initialize_config_dir(str(folder), version_base="1.3"):
        return compose("app", [f"+{choice}" for choice in choices])


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), COMPONENTS)
def test_a_strangers_app_can_instantiate_every_option(group, name, cwd):
    if name in ("wandb", "tensorboard"):
        pytest.importorskip(name)
    if name == "rich_progress_bar":
        pytest.importorskip("rich")
    node = strangers_config(cwd, f"{group}={name}")[group]
    if name == "pretrained":
        assert node.pretrained is True
        node.pretrained = False
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(3))], lr=1.0)
    match group:
        case "margin":
            head = instantiate(node, num_classes=7, embedding_size=5)
            values = {key: value for key, value in node.items() if key != "_target_"}
            assert isinstance(head, MarginSoftmaxLoss)
            assert {key: getattr(head, key) for key in values} == values
        case "loss":
            loss = instantiate(node, **({"num_classes": 5, "embedding_size": 5} if name == "margin" else {}))
            assert loss(torch.randn(3, 5), torch.tensor([4, 0, 2])) > 0
        case "augment":
            set_by_recipes = {"dtype", "seed", "fit", "crop_fraction", "views"}
            assert set(node) - {"_target_"} == set(inspect.signature(Augment).parameters) - set_by_recipes
            augment = instantiate(node)
            assert isinstance(augment, Augment)
            assert augment.eval()(torch.full((2, 3, 7, 5), 255, dtype=torch.uint8)).sub(1).abs().max() < 1e-6
        case "backbone":
            with torch.device("meta" if "iresnet" in name else "cpu"):
                embeddings = instantiate(node, image_size=(40, 32))(torch.zeros(2, 3, 40, 32))
            assert embeddings.shape == (2, node.embedding_size)
        case "optimizer":
            assert instantiate(node)(optimizer.param_groups[0]["params"]).defaults["lr"] == node.lr
        case "schedule":
            assert instantiate(node)(optimizer, total_steps=50, steps_per_epoch=5).get_last_lr() == [0.1]
        case "callbacks":
            metric = {"monitor": "val/loss", "mode": "min"} if name == "early_stopping" else {}
            assert list(node) == [name] * (name != "none")
            assert all(isinstance(instantiate(each, **metric), Callback) for each in node.values())
        case "trainer":
            assert isinstance(instantiate(node, accelerator="cpu"), Trainer)
        case _:
            assert isinstance(instantiate(node), Logger)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "name"), OPTIONS)
def test_every_option_composes_with_a_recipe(group, name):
    recipe = "classify" if group == "loss" or name == "classify_demo" else "face"
    recipe = "wsddn" if {group, name} & FOR_DETECTION else recipe
    plan = planning.plan("train", [f"recipe={recipe}", "data.root=faces", f"{group}={name}"])
    plan.require_complete()
    if group == "callbacks":
        assert plan.choices.get(group) == (None if name == "none" else f"[{name}]")
    else:
        assert plan.choices[group] == name


def test_the_wandb_sweep_composes():
    sweep = OmegaConf.to_container(OmegaConf.load(overrides.CONFIG_DIR / "wandb_sweep.yaml"))
    assert sweep["command"][:3] == ["${env}", "fulgurite", "train"]
    assert sweep["command"][-1] == "${args_no_hyphens}"
    assert sorted(sweep["parameters"]["margin"]["values"]) == composition.groups()["margin"]
    grid = [[f"{key}={value}" for value in spec["values"]] for key, spec in sweep["parameters"].items()]
    margins = set()
    for point in itertools.product(*(values[:: len(values) - 1] for values in grid)):
        job = overrides.parse([*sweep["command"][3:-1], *point])
        config = planning.plan("train", job).config
        assert config["logger"]["offline"] is False
        margins.add(tuple(config["margin"].values()))
    assert len(margins) == 4


@pytest.mark.parametrize("recipe", composition.groups()["recipe"])
def test_the_manual_names_every_key_and_option(recipe):
    pages = [Path(__file__).parents[3] / "docs" / f"{page}.md" for page in ("config", "augment", recipe)]
    words = set(re.findall(r"[\w.]+", "".join(page.read_text(encoding="utf-8") for page in pages)))
    keys = composition.flatten(planning.plan("train", [f"recipe={recipe}"]).config)
    for name in composition.groups()["margin"]:
        keys |= composition.defaults_of([f"+margin={name}"]).values
    assert [key for key in keys if "._" not in key and not {key, key.split(".")[-1]} & words] == []
    assert [name for _, name in OPTIONS if name not in words] == []


@pytest.mark.parametrize("name", sorted(set(composition.groups()["augment"]) - {"none"}))
def test_an_augment_option_lists_only_what_it_changes(name):
    base, option = (OmegaConf.load(overrides.CONFIG_DIR / f"augment/{each}.yaml") for each in ("none", name))
    assert option.pop("defaults") == ["none", "_self_"]
    assert [key for key, value in option.items() if base[key] == value] == []
