import pytest
import torch

from fulgurite.recipes.data.loading.loaders import ShuffledBatches
from fulgurite.recipes.errors import UserError
from fulgurite.recipes.face.data import FaceData

from ..data.folders import crowd, write_image, write_people


def prepared(root, training=True, **settings):
    data = FaceData(root=root and str(root), image_size=(4, 2), batch_size=8, num_workers=0, **settings)
    data.prepare(training)
    return data


def people(data):
    return {name.split("/")[0] for name in data.verification.names}


@pytest.fixture
def lfw(tmp_path):
    write_people(tmp_path / "train", crowd(10, 10))
    write_people(tmp_path / "test", {"al": 3, "bo": 2, "cy": 1})
    (tmp_path / "pairsDevTest.txt").write_text("2\nal 1 2\nbo 1 2\nal 3 bo 1\nal 1 bo 2\n")
    return tmp_path


def test_train_and_test_folders_with_their_pair_list(lfw, caplog):
    before = sorted(lfw.rglob("*"))
    data = prepared(lfw)
    verification = data.verification
    assert data.class_names == list(crowd(10, 10))
    assert verification.identities.tolist() == [0, 0, 0, 1, 1, 2]
    assert verification.pairs.tolist() == [[0, 1], [3, 4], [2, 3], [0, 4]]
    assert verification.same.tolist() == [True, True, False, False]
    shards = [ShuffledBatches(len(data.train_set), data.batch_size, world_size=size) for size in (1, 3, 20)]
    assert [len(batches) for batches in shards] == [12, 4, 1]
    data.setup("fit")
    data.setup("validate")
    data.save_split(lfw)
    assert data.verification is verification
    assert sorted(lfw.rglob("*")) == before
    assert "Leaving" not in caplog.text


@pytest.mark.parametrize("cache_gib", [0, 1])
def test_pairs_of_a_skipped_image_are_dropped(lfw, caplog, cache_gib):
    (lfw / "test/al/al_0002.png").write_bytes(b"")
    data = prepared(lfw, cache_gib=cache_gib)
    assert data.unreadable == [str(lfw / "test/al/al_0002.png")]
    assert "Dropping 1 of 4 pairs" in caplog.text
    ((images, indices),) = data.val_dataloader()
    assert indices.tolist() == list(range(5))
    shown = images[:, :2, 0, 0][data.verification.pairs].tolist()
    assert shown == [[[1, 1], [1, 2]], [[0, 3], [1, 1]], [[0, 1], [1, 2]]]


def test_evaluation_reads_no_training_image(lfw):
    for file in lfw.glob("train/*/*"):
        file.write_bytes(b"")
    assert len(prepared(lfw, training=False).verification.names) == 6
    with pytest.raises(UserError, match="Over 1%"):
        prepared(lfw)


def test_evaluation_takes_a_whole_folder_or_a_pair_list_alone(lfw):
    whole = prepared(lfw / "test", training=False).verification
    assert (len(whole.names), whole.same.tolist()) == (6, [True, False] * 4)
    listed = prepared(lfw / "test", training=False, pairs=str(lfw / "pairsDevTest.txt")).verification
    assert (len(listed.names), len(listed.pairs)) == (6, 4)
    (lfw / "list.txt").write_text(
        "test/al/al_0001.png test/al/al_0002.png 1\ntest/al/al_0001.png test/cy/cy_0001.png 0"
    )
    alone = prepared(None, training=False, pairs=str(lfw / "list.txt")).verification
    assert alone.names == ["al/al_0001.png", "al/al_0002.png", "cy/cy_0001.png"]
    assert (alone.identities, alone.pairs.tolist()) == (None, [[0, 1], [0, 2]])


@pytest.mark.parametrize("names", [("a", "b", "c"), ("probe/a", "gallery/b", "gallery/c")])
def test_folders_that_are_not_identities_give_none(lfw, names):
    a, b, c = (write_image(lfw / "other" / f"{name}.png").relative_to(lfw / "other") for name in names)
    (lfw / "other/pairs.csv").write_text(f"{a},{b},1\n{b},{c},0\n")
    verification = prepared(lfw, val_root=str(lfw / "other")).verification
    assert verification.identities is None
    assert verification.named_pairs() == [(str(a), str(b), True), (str(b), str(c), False)]


def test_people_on_both_sides_are_not_trained_on(lfw, caplog):
    write_people(lfw / "train", {"bo": 1})
    assert prepared(lfw).class_names == list(crowd(10, 10))
    assert "Leaving 1 of 101 images (1 identities) out of training" in caplog.text
    lines = ["test/al/al_0001.png 7", "train/p000/p000_0001.png 7"]
    lines += [f"train/p00{person}/p00{person}_0001.png 1{person}" for person in range(1, 6)]
    (lfw / "list.txt").write_text("\n".join(lines))
    assert "7" not in prepared(lfw / "list.txt", val_root=str(lfw / "test")).class_names


def test_a_saved_split_outlives_the_seed_and_new_people(tmp_path):
    root = write_people(tmp_path / "faces", crowd(20, 3))
    first = prepared(root, holdout=0.2)
    assert (len(people(first)), len(first.class_names), len(first.train_set)) == (4, 16, 48)
    assert people(first).isdisjoint(first.class_names)
    first.save_split(tmp_path / "run")
    split_file, pairs = tmp_path / "run/split.json", first.verification.named_pairs()

    write_people(root, {"new": 2})
    resumed = prepared(root, seed=5, split_file=split_file)
    assert resumed.class_names == ["new", *first.class_names]
    assert resumed.verification.named_pairs() == pairs
    evaluated = prepared(root, training=False, split_file=split_file).verification
    assert torch.equal(evaluated.identities, first.verification.identities)
    from_list = prepared(root, training=False, pairs=str(tmp_path / "run/pairs.txt"))
    assert from_list.verification.named_pairs() == pairs

    strangers = write_people(tmp_path / "strangers", crowd(3, 2, prefix="s"))
    assert len(people(prepared(strangers, training=False, split_file=split_file))) == 3
    (root / pairs[0].first).unlink()
    with pytest.raises(UserError, match=f"holds out {pairs[0].first}"):
        prepared(root, split_file=split_file)


def test_mistakes_are_found_before_training(lfw):
    with pytest.raises(UserError, match=r"data\.root=.*nowhere does not exist"):
        prepared(lfw / "nowhere")
    with pytest.raises(UserError, match=r"data\.pairs=.*does not exist"):
        prepared(lfw, pairs=str(lfw / "nowhere"))
    with pytest.raises(UserError, match="0 same and 0 different"):
        prepared(write_people(lfw / "singles", crowd(3, 1)), training=False)
    (lfw / "pairsDevTest.txt").write_text("al 1 2\n")
    with pytest.raises(UserError, match=r"pairsDevTest\.txt gives 1 same and 0 different"):
        prepared(lfw)
    (lfw / "train").rename(lfw / "elsewhere")
    with pytest.raises(UserError, match="no train folder"):
        prepared(lfw)
