import itertools
import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

from fulgurite.recipes import Classifier
from fulgurite.recipes.classify.heads import BinaryCrossEntropy, MultiLabelSVM
from fulgurite.recipes.classify.multi_label import tag_report
from fulgurite.recipes.cli import main

from ..inference.models import answers, run
from ..inference.test_predict import table
from ..running import checkpoint, metrics, refusal
from .test_recipe import TINY, evaluate, held_out, train

pytestmark = pytest.mark.usefixtures("cwd")

COLOURS = ["blue", "green", "red"]


def tags_of(number):
    return [name for bit, name in enumerate(COLOURS) if number >> bit & 1]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A photo's tags are its bright channels: from none to all three."""
    folder, rng = tmp_path_factory.mktemp("tagged"), np.random.default_rng(0)
    for number in range(40):
        pixels = 190 * (number >> np.array([2, 1, 0]) & 1) + rng.integers(0, 64, (15, 13, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    rows = (f"{number}.png,{';'.join(tags_of(number))}\n" for number in range(40))
    (folder / "tags.csv").write_text("file,tags\n" + "".join(rows))
    return folder / "tags.csv"


def test_the_losses_judge_each_class_alone():
    scores, targets = torch.randn(5, 4), torch.randint(2, (5, 4)).float()
    signed = (2 * targets - 1) * scores
    torch.testing.assert_close(MultiLabelSVM(margin=2)(scores, targets), (2 - signed).relu().square().sum(1))
    torch.testing.assert_close(BinaryCrossEntropy()(scores, targets), -signed.sigmoid().log().sum(1))


def test_the_metrics_are_scikit_learns():
    torch.manual_seed(0)
    scores, targets = (30 * torch.randn(50, 4)).round(), torch.rand(50, 4) < torch.tensor([0.5, 0.2, 0.1, 0])
    found = tag_report(scores, targets, list("abcd")).metrics
    assert found["map"] == pytest.approx(average_precision_score(targets[:, :3], scores[:, :3]))
    assert found["macro_f1"] == pytest.approx(f1_score(targets[:, :3], scores[:, :3] > 0, average="macro"))
    assert found["micro_f1"] == pytest.approx(f1_score(targets, scores > 0, average="micro"))
    assert list(tag_report(scores[:, 3:], targets[:, 3:], ["d"]).metrics) == ["exact_match"]


def test_chance_is_the_mean_over_all_orders():
    targets = torch.tensor([[True], [True], [False], [False]])
    reports = [
        tag_report(torch.tensor(order)[:, None], targets, ["a"]) for order in itertools.permutations(range(4))
    ]
    assert reports[0].chance["map"].level == pytest.approx(np.mean([each.metrics["map"] for each in reports]))


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "balance"), [("cross_entropy", "weights"), ("svm", "sampling")])
def test_tags_are_learned_predicted_and_exported(loss, balance, tagged, cwd):
    length = (
        "trainer.max_epochs=60",
        "trainer.check_val_every_n_epoch=60",
        "data.batch_size=32",
        "backbone.width=8",
    )
    folder = train(tagged, cwd / "run", f"loss={loss}", f"data.balance={balance}", "augment=flip", *length)
    assert checkpoint(folder)["fulgurite"]["class_names"] == COLOURS and len(held_out(folder)) == 8
    assert metrics(folder)["val/map"] == metrics(folder)["val/exact_match"] == 1
    assert [row[0] for row in table(folder / "tables/classes.csv")] == ["class", *COLOURS]
    assert evaluate(folder, cwd / "again") == metrics(folder, "val/")

    assert run("predict", folder, cwd / "out", f"input={tagged.parent}")["multi_label"]
    header, *rows = table(cwd / "out/classes.csv")
    classify = Classifier.load(folder, device="cpu")
    scores = classify(tagged.parent / row[0] for row in rows)
    assert header[:3] == ["file", "tags", "class"]
    assert [row[1] for row in rows] == list(map(";".join, classify.names(scores)))
    assert [sorted(classify.names(classify(tagged.parent / f"{n}.png"))) for n in (0, 5)] == [[], tags_of(5)]

    about = run("export", folder, cwd / "deployed")
    assert (about["multi_label"], about["softmax"], about["sigmoid"]) == (True, False, loss != "svm")
    pixels = np.asarray(Image.open(tagged.parent / "5.png").resize((11, 13)))
    logits = answers(cwd / "deployed", data=torch.tensor(pixels).permute(2, 0, 1)[None] / 127.5 - 1)[0]
    assert (logits[0] > 0).tolist() == [True, False, True]


def test_check_counts_each_tag_and_preview_finds_the_photos(tagged, cwd, capsys, monkeypatch):
    assert main(["check", *TINY, f"data.root={tagged}", "output_dir=out"]) == 0
    assert "20  green" in capsys.readouterr().out
    record = json.loads((cwd / "out/dataset.json").read_text())
    assert (record["images"], record["classes"], record["problems"]) == (40, 3, [])
    monkeypatch.setattr(
        "fulgurite.recipes.inspection.preview.captioned_sheet", lambda *_, **__: Image.new("L", (1, 1))
    )
    assert main(["preview", *TINY, f"data.root={tagged}", "output_dir=out"]) == 0


@pytest.mark.parametrize(
    ("mistake", "words"),
    [("loss=margin", "one label an image"), ("data.multi_label=false", "Each line needs")],
)
def test_a_setting_for_one_label_is_refused(mistake, words, tagged, capsys):
    assert words in refusal(capsys, "train", *TINY, f"data.root={tagged}", mistake)


def test_a_stray_second_label_is_named(cwd, capsys):
    for number in range(60):
        (cwd / f"{number}.png").touch()
    (cwd / "list.csv").write_text("".join(f"{n}.png,{COLOURS[n % 2]}\n" for n in range(60)) + "7.png,red\n")
    message = refusal(capsys, "train", *TINY, "data.root=list.csv")
    assert "7.png has 'green', 'red'" in message and "data.multi_label=true" in message
