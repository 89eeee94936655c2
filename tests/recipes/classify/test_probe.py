import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Trainer
from sklearn.linear_model import LogisticRegression

from fulgurite.recipes.backbones import timm_embedder
from fulgurite.recipes.classify.probe import fit_linear, spread_sample
from fulgurite.recipes.classify.recipe import assemble
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning

from ..faults.jobs import job
from ..running import checkpoint, metrics, refusal
from .test_recipe import TINY, write_photos

pytestmark = pytest.mark.usefixtures("cwd")

PRETRAINED = [each for each in TINY if not each.startswith(("backbone", "optimizer"))]


def trunk(*_, **__):
    """Always the same features, with a BatchNorm."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(3, 24, 1), torch.nn.BatchNorm2d(24), torch.nn.Tanh()
        return torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())


@pytest.fixture(autouse=True)
def _without_downloads(monkeypatch):
    monkeypatch.setattr(timm_embedder, "create_timm_model", trunk)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


def train(root, folder, *overrides):
    assert main(["train", *PRETRAINED, f"data.root={root}", f"output_dir={folder}", *overrides]) == 0
    return folder


def test_the_fit_is_scikit_learns():
    torch.manual_seed(0)
    inputs, labels = torch.randn(60, 9) * torch.logspace(-1, 1, 9), torch.arange(60) % 4
    weight = fit_linear(inputs, 4, lambda x: F.cross_entropy(x, labels, reduction="sum"), 2.0)
    wanted = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8, max_iter=999).fit(
        inputs.double(), labels
    )
    np.testing.assert_allclose(weight, wanted.coef_, atol=5e-3)


def test_a_large_set_is_sampled_evenly():
    labels = np.repeat([0, 1, 2], [500, 3, 100])
    assert np.bincount(labels[spread_sample(labels, 23, seed=0)]).tolist() == [10, 3, 10]
    assert spread_sample(labels, 999, seed=0).tolist() == list(range(603))


@pytest.mark.parametrize(
    "choice", ["loss=cross_entropy", "loss=svm data.multi_label=true", "margin=subcenter"]
)
@pytest.mark.parametrize("size", [8, 40])
def test_the_probe_alone_tells_the_classes_apart(choice, size, photos, cwd):
    still = "optimizer.lr=0", "trainer.max_epochs=1", f"backbone.embedding_size={size}"
    found = metrics(train(photos, cwd / "run", *choice.split(), *still))
    assert found.get("val/accuracy", found.get("val/map")) == 1


def test_statistics_stay_and_a_resumed_run_does_not_probe_again(photos, cwd):
    unbroken = checkpoint(train(photos, cwd / "unbroken", "schedule=constant"))["state_dict"]
    stopped = train(photos, cwd / "stopped", "schedule=constant", "trainer.max_steps=4")
    assert main(["train", f"resume={stopped}", "trainer.max_steps=-1"]) == 0
    torch.testing.assert_close(checkpoint(stopped)["state_dict"], unbroken, rtol=0, atol=0)
    assert not unbroken["backbone.trunk.1.running_mean"].any()
    assert not torch.equal(unbroken["backbone.trunk.0.weight"], trunk()[0].weight)


@pytest.mark.parametrize(("typed", "wanted"), [("seed=0", (80, 4, 8)), ("trainer.max_epochs=3", (3, 1, 2))])
def test_a_small_set_gets_enough_steps(typed, wanted, photos):
    line = [each for each in TINY if "max_epochs" not in each]
    plan, trainer = planning.plan("train", [*line, f"data.root={photos}", typed]), Trainer(logger=False)
    assemble(plan, trainer)
    node = plan.config["trainer"]
    assert (
        node["max_epochs"],
        node["check_val_every_n_epoch"],
        plan.config["schedule"]["warmup_epochs"],
    ) == wanted


def test_finetuning_needs_something_pretrained(photos, capsys):
    message = refusal(capsys, "train", *TINY, f"data.root={photos}", "finetune.lr_factor=1")
    assert "is for backbone=pretrained" in message


@pytest.mark.slow
def test_two_processes_share_the_photos_and_start_alike(photos, cwd):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet.r160_in1k"), cwd / "model", safe_serialization=True
    )
    line = [*PRETRAINED, f"data.root={photos}", f"backbone.name=local-dir:{cwd}/model", "data.decode=device"]
    line += ["optimizer.lr=0", "data.image_size=16", "backbone.embedding_size=96"]
    heads = []
    for devices in (1, 2):
        status, output = job(["train", *line, f"trainer.devices={devices}", f"output_dir={devices}"])
        assert status == 0 and "probe on 28 images" in output, output
        weights = checkpoint(cwd / str(devices))["state_dict"]
        heads.append(weights["head.linear.weight"] @ weights["backbone.fc.weight"])
    torch.testing.assert_close(*heads, rtol=0, atol=0.02 * heads[0].abs().max().item())
