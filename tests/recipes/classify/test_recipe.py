import importlib.util
import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fulgurite.recipes.backbones import SmallConvNet
from fulgurite.recipes.classify.heads import build_head
from fulgurite.recipes.cli import main
from fulgurite.recipes.config import planning

from ..faults.jobs import job
from ..running import checkpoint, metrics, refusal, wandb_records

pytestmark = pytest.mark.usefixtures("cwd")

NAMES = ["$a_$", "10", "9", "Vögel", "train", "猫", "x y"]
TINY = (
    "recipe=classify",
    "backbone=small",
    "backbone.width=4",
    "backbone.embedding_size=9",
    "data.image_size=[13,11]",
    "data.batch_size=8",
    "data.num_workers=0",
    "optimizer.lr=0.02",
    "trainer=cpu",
    "trainer.max_epochs=2",
    "trainer.num_sanity_val_steps=0",
    "logger=csv",
)


def write_photos(folder, names=NAMES, photos=5, seed=0, size=None):
    """Each class is a colour under noise, at mixed sizes."""
    rng = np.random.default_rng(seed)
    for name in names:
        colour = 190 * np.array([(NAMES.index(name) + 1) >> bit & 1 for bit in range(3)])
        (folder / name).mkdir(parents=True)
        for photo in range(photos):
            pixels = colour + rng.integers(0, 64, (*(size or rng.integers(9, 40, 2)), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{photo}.png")
    return folder


def train(root, folder, *overrides):
    assert main(["train", *TINY, f"data.root={root}", f"output_dir={folder}", *overrides]) == 0
    return folder


def evaluate(source, folder, *overrides):
    line = [f"checkpoint={source}", "trainer=cpu", "logger=csv", f"output_dir={folder}", *overrides]
    assert main(["eval", *line]) == 0
    return metrics(folder, "val/")


def held_out(run):
    return json.loads((run / "split.json").read_text())["images"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    """Made before the charts are taken away. Its images are streamed."""
    logger = "wandb" if importlib.util.find_spec("wandb") else "csv"
    return train(photos, tmp_path_factory.mktemp("run") / "run", f"logger={logger}", "data.cache_gib=0")


@pytest.mark.slow
def test_the_digits_are_learned(cwd, capsys):
    pytest.importorskip("sklearn")
    line = ["recipe=classify", "logger=csv", "output_dir=run", "trainer=cpu", "trainer.max_epochs=4"]
    assert main(["train", *line]) == 0
    assert "1,438 images of 10 classes with loss=svm" in capsys.readouterr().out
    assert checkpoint(cwd / "run")["fulgurite"]["settings"]["values"]["augment.elastic_amplitude"] > 0
    assert metrics(cwd / "run")["val/accuracy"] >= 0.98
    assert evaluate(cwd / "run", cwd / "again", "seed=5")["val/accuracy"] >= 0.98


def test_a_run_leaves_its_metrics_and_plots(run):
    assert set(metrics(run, "val/")) == {"val/accuracy", "val/balanced_accuracy", "val/top5_accuracy"}
    assert sorted(name.partition("/")[0] for name in held_out(run)) == sorted(NAMES)
    for name in ("confusion", "mistakes"):
        assert Image.open(run / "pictures" / f"{name}.png").width > 400
        if importlib.util.find_spec("wandb"):
            assert any(f"pictures/{name}" in str(record.history) for record in wandb_records(run))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("margin", "kind", "rows"),
    [
        ("adaface", "AdaFaceLoss", 7),
        ("magface", "MagFaceLoss", 7),
        ("elasticface", "ElasticFaceLoss", 7),
        ("elasticface_cos", "ElasticFaceLoss", 7),
        ("subcenter", "MarginSoftmaxLoss", 21),
    ],
)
def test_a_margin_brings_its_own_head(margin, kind, rows, photos, cwd):
    plan = planning.plan("train", [*TINY, f"data.root={photos}", f"margin={margin}"])
    assert type(build_head(plan, 7)).__name__ == kind
    folder = train(photos, cwd / "run", f"margin={margin}", "trainer.max_steps=2")
    assert checkpoint(folder)["state_dict"]["head.centers"].shape == (rows, 9)
    assert evaluate(folder, cwd / "again") == metrics(folder, "val/")


def test_its_head_is_not_sharded(photos, capsys):
    assert "recipe=face" in refusal(capsys, "train", *TINY, f"data.root={photos}", "+margin.sharded=true")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("choice", "weights"),
    [
        ("loss=svm", "head.linear.bias"),
        ("loss=cross_entropy", "head.linear.bias"),
        ("margin=arcface", "head.centers"),
    ],
)
def test_every_loss_learns(choice, weights, photos, cwd):
    folder = train(photos, cwd / "run", choice, "trainer.max_epochs=16", "trainer.check_val_every_n_epoch=16")
    assert metrics(folder)["val/accuracy"] > 0.8
    assert len(checkpoint(folder)["state_dict"][weights]) == len(NAMES)


def test_a_margin_selects_its_loss_unless_another_is_named():
    plan = planning.plan("train", ["recipe=classify", "margin=arcface"])
    assert (plan.choices["loss"], plan.config["margin"]["m2"], plan.config["margin"]["m3"]) == (
        "margin",
        0.5,
        0,
    )
    assert planning.plan("train", ["recipe=classify", "margin=arcface", "loss=svm"]).choices["loss"] == "svm"


def test_eval_finds_the_held_out_images_of_the_same_set_only(run, photos, cwd, capsys):
    lone = shutil.copy(run / "checkpoints" / "last.ckpt", cwd)
    moved = shutil.copytree(photos, cwd / "moved")
    for number, (source, *overrides) in enumerate([[run], [lone, "seed=3"], [run, f"data.root={moved}"]]):
        assert evaluate(source, cwd / str(number), *overrides) == metrics(run, "val/")
        assert held_out(cwd / str(number)) == held_out(run)
    evaluate(run, cwd / "all", f"data.root={write_photos(cwd / 'namesakes', seed=1)}")
    assert "Validating on 35 images" in capsys.readouterr().out


def test_eval_maps_classes_by_name_and_matches_a_plain_reference(photos, cwd):
    folder = train(photos, cwd / "run", "augment=flip", "trainer.max_epochs=3")
    others = write_photos(cwd / "others", ["猫", "Vögel", "9"], photos=3, seed=2, size=(13, 11))
    (others / "9" / "0.png").unlink()
    saved = checkpoint(folder)
    weights, names = saved["state_dict"], saved["fulgurite"]["class_names"]
    net = SmallConvNet(embedding_size=9, image_size=(13, 11), width=4).eval()
    net.load_state_dict({name: weights[f"backbone.{name}"] for name in net.state_dict()})
    right = []
    for path in others.glob("*/*"):
        image = torch.tensor(np.asarray(Image.open(path))).permute(2, 0, 1)[None] / 127.5 - 1
        scores = net(image) @ weights["head.linear.weight"].T + weights["head.linear.bias"]
        right.append(names[scores.argmax()] == path.parent.name)
    (others / "Vögel").rename(others / unicodedata.normalize("NFD", "Vögel"))
    assert any(right)
    assert evaluate(folder, cwd / "out", f"data.root={others}")["val/accuracy"] == pytest.approx(
        np.mean(right)
    )


def test_eval_holds_nothing_out_of_a_root_that_was_trained_on_whole(photos, cwd, capsys):
    others = write_photos(cwd / "others", ["9"])
    folder = train(photos, cwd / "run", f"data.val_root={others}", "trainer.max_steps=1")
    evaluate(folder, cwd / "out", f"data.root={photos}")
    assert "Validating on 35 images" in capsys.readouterr().out


def test_an_unknown_class_is_named(run, cwd, capsys):
    others = write_photos(cwd / "others", ["9", "Vögel"])
    (others / "Vögel").rename(others / "Vogel")
    message = refusal(capsys, "eval", f"checkpoint={run}", f"data.root={others}")
    assert "not trained on: 'Vogel'" in message and "Did you mean Vögel?" in message
    assert not (cwd / "outputs").exists()


def test_split_folders_lists_and_an_unlabelled_test_folder(cwd, capsys):
    write_photos(cwd / "set" / "Train", NAMES[:3])
    write_photos(cwd / "set" / "test", NAMES[1:2], photos=4)
    assert "val/top5_accuracy" not in metrics(train(cwd / "set", cwd / "folders", "trainer.max_steps=1"))
    assert "15 images of 3 classes" in (printed := capsys.readouterr().out) and "Validating on 4" in printed

    (cwd / "list.txt").write_text("set/Train/9/0.png 9\nset/Train/9/1.png 9\n")
    train(cwd / "set", cwd / "listed", "data.val_root=list.txt", "trainer.max_steps=1")
    assert "Validating on 2" in capsys.readouterr().out

    for path in list((cwd / "set" / "test" / "10").iterdir()):
        path.rename(path.parent.parent / path.name)
    assert len(held_out(train(cwd / "set", cwd / "unlabelled", "trainer.max_steps=1"))) == 3


@pytest.mark.slow
def test_resume_reaches_the_unbroken_run_and_keeps_its_hold_out(photos, cwd, capsys):
    root = shutil.copytree(photos, cwd / "photos")
    unbroken = train(root, cwd / "unbroken", "schedule=constant")
    stopped = train(root, cwd / "stopped", "schedule=constant", "trainer.max_steps=2")
    assert main(["train", f"resume={stopped}", "trainer.max_steps=-1"]) == 0
    torch.testing.assert_close(
        checkpoint(stopped)["state_dict"], checkpoint(unbroken)["state_dict"], rtol=0, atol=0
    )

    assert "has no margin to set" in refusal(capsys, "train", f"resume={stopped}", "margin=arcface")

    (root / held_out(stopped)[0]).unlink()
    assert main(["train", f"resume={stopped}", "trainer.max_epochs=3", "seed=9"]) == 0
    assert "1 of the 7 held-out images are no longer" in capsys.readouterr().out
    assert held_out(stopped) == held_out(unbroken)
    evaluate(stopped, cwd / "out", f"data.root={root.rename(cwd / 'moved')}")
    assert "Validating on 6 images" in capsys.readouterr().out


@pytest.mark.slow
def test_two_processes_give_the_metrics_of_one(run, cwd):
    line = [f"checkpoint={run}", "trainer=cpu", "trainer.devices=2", "data.batch_size=3", "logger=csv"]
    status, output = job(["eval", *line, "output_dir=two"])
    assert status == 0, output
    assert metrics(cwd / "two", "val/") == metrics(run, "val/")


def test_a_timm_model_brings_its_statistics_and_is_fetched_once(photos, cwd, capsys, monkeypatch):
    timm = pytest.importorskip("timm")
    create, fetches = timm.create_model, []

    def without_network(name, *, pretrained, **options):
        model = create(name, **options)
        model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)}
        fetches.append(pretrained)
        return model

    monkeypatch.setattr(timm, "create_model", without_network)
    line = ["train", "recipe=classify", f"data.root={photos}", "backbone.name=timm/test_resnet.r160_in1k"]
    line += ["data.image_size=32", "trainer=cpu", "logger=csv", "trainer.max_steps=1", "augment.std=0.25"]
    assert main([*line, "output_dir=run"]) == 0
    values = checkpoint(cwd / "run")["fulgurite"]["settings"]["values"]
    assert (values["augment.mean"], values["augment.std"]) == ([0.1, 0.2, 0.3], 0.25)
    assert evaluate(cwd / "run", cwd / "out") == metrics(cwd / "run", "val/")
    assert main(["train", "resume=run", "trainer.max_steps=2"]) == 0
    assert fetches == [True, False, False]

    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    assert "backbone.pretrained=false" in refusal(capsys, *line)


@pytest.mark.parametrize(
    ("mistakes", "words"),
    [
        ("loss=hinge", "Choose from cross_entropy, margin, svm"),
        ("loss=svm loss.margin=wide", "loss.margin=wide must be a number"),
        ("loss.label_smoothing=2", "loss.label_smoothing"),
        ("data.fit=zoom", "crop, pad, stretch"),
        ("data.oversample=0.5", "data.oversample"),
        ("data.holdout=1.5", "data.holdout"),
        ("augment.crop_area=[2,3]", "augment: crop_area"),
        ("augment.padding=wrap", "augment: padding"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(mistakes, words, photos, cwd, capsys):
    assert words in refusal(capsys, "train", *TINY, f"data.root={photos}", *mistakes.split())
    assert not list(cwd.iterdir())


def test_scores_that_are_not_finite_give_no_accuracy(run, cwd, capsys):
    content = checkpoint(run)
    content["state_dict"]["head.linear.bias"][3] = torch.nan
    torch.save(content, "diverged.ckpt")
    assert evaluate("diverged.ckpt", cwd / "out") == {}
    assert "not finite" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["svm", "margin"])
def test_mixed_precision_trains_resumes_and_evaluates_on_a_gpu_if_there_is_one(loss, photos, cwd):
    machine = [f"trainer={'gpu' if torch.cuda.is_available() else 'cpu'}", "trainer.precision=bf16-mixed"]
    folder = train(photos, cwd / "run", f"loss={loss}", "trainer.max_steps=2", *machine)
    assert main(["train", f"resume={folder}", "trainer.max_steps=4"]) == 0
    assert checkpoint(folder)["optimizer_states"][0]["state"][0]["step"] == 4
    again = evaluate(folder, cwd / "out", *machine)["val/accuracy"]
    assert again == pytest.approx(metrics(folder)["val/accuracy"], abs=0.15)  # one image of seven
