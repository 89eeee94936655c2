import numpy as np
import pytest
import torch

from fulgurite.recipes.face.validation.retrieval import Retrieval, find_retrieval_files

from ....metrics.test_retrieval import by_sorting
from ...data.folders import write_image
from ...running import TINY, checkpoint, metrics, refusal, train
from .plain import embedder, evaluate, photo, save, unit

pytestmark = pytest.mark.usefixtures("cwd")


def expected_metrics(queries, gallery, ranks=(1, 5, 10)):
    first, precision = np.array(by_sorting(queries, gallery)).T
    return {"val/map": precision.mean(), **{f"val/recall_at_{k}": (first <= k).mean() for k in ranks}}


def write(folder, names, embed=lambda pixels: 1):
    """``names`` gives each file's person and view."""
    rng, rows = np.random.default_rng(len(names)), []
    for name, (person, view) in names.items():
        save(pixels := photo(person + 1, rng), folder / name)
        rows.append((unit(embed(pixels)), person, view or folder / name))
    return rows


def products(people, photos):
    return {f"item {person}/{n}.png": (person, None) for person in people for n in range(photos)}


def test_folders_with_distractors_and_a_query_without_a_match(trained, cwd, capsys):
    embed = embedder(trained, mirror=False)
    queries = write(cwd / "query", products(range(2, 9), 2), embed)
    gallery = write(cwd / "gallery", products(range(8), 3), embed)
    line = ["data.query=query", "data.gallery=gallery", "mirror=false", "verification.ranks=[1,3,99]"]
    assert evaluate(trained, cwd / "out", *line) == pytest.approx(
        expected_metrics(queries, gallery, (1, 3, 99))
    )
    assert "Leaving out 2 of 14 queries" in capsys.readouterr().out


def test_an_image_does_not_find_itself(trained, cwd):
    rows = write(cwd / "all", products(range(7), 3), embedder(trained))
    (cwd / "list.txt").write_text("".join(f"all/item {n}/0.png\titem {n}\n" for n in range(7)))
    found = evaluate(trained, cwd / "whole", "data.query=all", "data.gallery=all")
    assert found == pytest.approx(expected_metrics(rows, rows))
    found = evaluate(trained, cwd / "some", "data.query=list.txt", "data.gallery=all")
    assert found == pytest.approx(expected_metrics(rows[::3], rows))


def test_markets_names_give_identities_cameras_and_junk(trained, cwd):
    def names(people, cameras):
        return {f"{p:04d}_c{c}s1_0451_00.png".replace("-001", "-1"): (p, c) for p in people for c in cameras}

    queries = write(cwd / "query", names(range(1, 6), (1, 2)), embedder(trained))
    gallery = write(cwd / "test", names(range(-1, 6), (1, 3, 4)), embedder(trained))
    (cwd / "test/Thumbs.db").touch()
    found = evaluate(trained, cwd / "out", "data.query=query", "data.gallery=test")
    assert found == pytest.approx(expected_metrics(queries, gallery[3:]))


def test_training_on_tall_images_is_judged_by_map(faces, cwd):
    write(cwd / "query", products(range(5), 1))
    write(cwd / "gallery", products(range(5), 2))
    line = ["data.query=query", "data.gallery=gallery", "data.holdout=null", "mirror=false"]
    run = train(faces, cwd / "run", *line, "data.image_size=[32,16]", "trainer.max_steps=2")
    about = checkpoint(run, "best")["fulgurite"]
    assert (len(about["class_names"]), about["best"]) == (12, metrics(run)["val/map"])
    assert "untrained/map" in metrics(run)
    assert evaluate(run, cwd / "again") == metrics(run, "val/")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("data.query=a", "go together"),
        ("data.query=a data.gallery=b", "has a match"),
        ("data.query=a data.gallery=a", "has a match"),
        ("data.query=a/x data.gallery=b", "a/x holds no labelled images"),
        ("data.query=a data.gallery=c", "data.gallery="),
        ("verification.ranks=[0]", "must be at least 1"),
    ],
)
def test_mistakes_are_named(overrides, words, faces, cwd, capsys):
    write(cwd, {"a/x/0.png": (0, None), "b/y/0.png": (1, None)})
    assert words in refusal(capsys, "train", *TINY, f"data.root={faces}", *overrides.split())


@pytest.mark.parametrize("query", ["0007/0007_c1s1_01.png", "0007_c1s1_01.png"])
@pytest.mark.parametrize("form", ["{}_c{}s1_02.png", "{}_c00{}_02.png", "{:0>4}C{}T0001F002.png"])
def test_cameras_count_inside_identity_folders(query, form, cwd):
    write_image(cwd / "query" / query)
    for person, camera in [("-1", 2), ("0007", 1), ("0007", 2), ("0008", 1)]:
        write_image(cwd / "gallery" / person / form.format(person, camera))
    asked, held = (find_retrieval_files(cwd / name, name) for name in ("query", "gallery"))
    search = Retrieval.of(asked, [0], held, list(range(len(held.files))), start=1)
    # The query, its twin, its match and another person.
    embeddings = torch.nn.functional.normalize(torch.tensor([[1, rise] for rise in (0.0, 0.1, 0.9, 0.5)]))
    assert search.score(embeddings, [1, 2]).metrics == {"map": 0.5, "recall_at_1": 0, "recall_at_2": 1}
