"""A detector's targets, and ``tv_tensors``: what follows unnamed, and what is dropped."""

import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.ops import box_area, box_convert, masks_to_boxes
from torchvision.transforms import v2

from fulgurite import Augment, GPUAugmentation

from .recorder import Recorder, SyncWatcher, fit, make_trainer, repeat

SIZES = [(20, 60), (50, 20), (20, 20)]
# Of each of the first two images, a centre crop keeps one object whole, cuts one, and loses the first.
BOXES = [
    [[1, 2, 9, 8], [24, 4, 30, 12], [34, 10, 50, 18]],
    [[2, 40, 9, 48], [3, 20, 13, 26], [0, 5, 8, 19]],
    [],
]


def make_batch(sizes=SIZES, boxes=BOXES):
    images, targets = [], []
    for index, (size, corners) in enumerate(zip(sizes, boxes, strict=True)):
        masks = torch.zeros(len(corners), *size, dtype=torch.uint8)
        for mask, (x1, y1, x2, y2) in zip(masks, corners, strict=True):
            mask[y1:y2, x1:x2] = 1
        own = torch.tensor(corners, dtype=torch.float32).view(-1, 4)
        points = torch.cat([own.view(-1, 2, 2), torch.full((len(own), 2, 1), 2)], 2)
        images.append((masks.sum(0, dtype=torch.uint8) * 255).repeat(3, 1, 1))
        targets.append(
            {
                "boxes": own,
                "labels": torch.arange(len(own)) + 1,
                "masks": masks,
                "keypoints": points,
                "area": box_area(own),
                "iscrowd": torch.zeros(len(own), dtype=torch.uint8),
                "image_id": torch.tensor([index]),
            }
        )
    return images, targets


def run(batch, augment=None, precision="32-true", **keys):
    callback = GPUAugmentation(augment or Augment(size=20), **{"flip_pairs": (), **keys})
    return fit(callback, batch, 1, precision=precision)[0]


def as_tv_tensors(image, target, layout):
    size = tuple(image.shape[1:])
    boxes = box_convert(target["boxes"], "xyxy", layout.lower())
    return {
        "where": tv_tensors.BoundingBoxes(boxes, format=layout, canvas_size=size),
        "shapes": tv_tensors.Mask(target["masks"]),
        "dots": tv_tensors.KeyPoints(target["keypoints"][..., :2], canvas_size=size),
        "labels": target["labels"],
    }


@pytest.mark.parametrize("layout", ["XYXY", "XYWH", "CXCYWH"])
@pytest.mark.parametrize("size", [None, 20])
def test_tv_tensors_get_what_torchvision_gives(layout, size):
    images, targets = make_batch()
    targets = [as_tv_tensors(*pair, layout) for pair in zip(images, targets, strict=True)]
    crop = [v2.CenterCrop(size)] if size else []
    reference = v2.Compose(
        [*crop, v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1), v2.ClampBoundingBoxes()]
    )
    seen = run((images, targets), Augment(size=size, flip=1, vertical_flip=1))
    for image, target, source in zip(*seen, zip(images, targets, strict=True), strict=True):
        expected_image, expected = reference(tv_tensors.Image(source[0]), source[1])
        _, stays = v2.functional.sanitize_bounding_boxes(expected["where"])
        expected["dots"] = expected["dots"] + 1  # torchvision mirrors points as pixel indices
        assert_close(image, expected_image / 255, atol=1e-4, rtol=0)
        for name, value in target.items():
            assert type(value) is type(source[1][name])
            assert_close(value.as_subclass(torch.Tensor), expected[name][stays], atol=1e-4, rtol=0)
        assert target["where"].format.name == layout
        assert target["where"].canvas_size == target["dots"].canvas_size == image.shape[1:]
    assert targets[0]["where"].canvas_size == SIZES[0]


@pytest.mark.parametrize("keys", [{}, {"boxes": "1.boxes", "masks": "1.masks", "points": "1.keypoints"}])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_an_object_that_leaves_is_dropped_with_all_its_entries(keys, precision):
    images, targets = make_batch()
    for target in targets:
        count = len(target["boxes"])
        target |= {"names": list("abc"[:count]), "more": {"track": np.arange(count)}, "path": "abc"}
    _, (first, second, empty) = run((images, targets), precision=precision, **keys)
    assert_close(first["boxes"], torch.tensor([[4.0, 4, 10, 12], [14, 10, 20, 18]]))
    assert_close(second["boxes"], torch.tensor([[3.0, 5, 13, 11], [0, 0, 8, 4]]))
    assert_close(first["keypoints"], torch.tensor([[[4.0, 4, 2], [10, 12, 2]], [[14, 10, 2], [0, 0, 0]]]))
    for target in (first, second):
        assert_close(masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1]), target["boxes"])
        assert_close(target["area"], box_area(target["boxes"]))
        assert (target["labels"].tolist(), target["iscrowd"].tolist()) == ([2, 3], [0, 0])
        assert (target["names"], target["more"]["track"].tolist(), target["path"]) == (
            ["b", "c"],
            [1, 2],
            "abc",
        )
    assert [empty[name].shape for name in ("boxes", "masks", "keypoints")] == [(0, 4), (0, 20, 20), (0, 2, 3)]
    assert len(targets[0]["boxes"]) == len(targets[0]["names"]) == 3


def test_entries_of_the_image_stay_even_if_as_long_as_the_boxes():
    images, (target,) = make_batch(SIZES[:1], [BOXES[0][:1]])
    whole = {"image_id": torch.tensor([7]), "orig_size": [5], "scale": torch.tensor([1.0, 2])}
    _, (seen,) = run((images, [target | whole]))
    assert seen["boxes"].shape == (0, 4)
    assert_close({name: seen[name] for name in whole}, whole)


@pytest.mark.parametrize("keys", [{}, {"boxes": "1.boxes"}])
@pytest.mark.parametrize("size", [None, 20])
def test_images_without_objects_may_lack_the_entries_or_their_shapes(keys, size):
    images, targets = make_batch([(20, 20), (20, 20), (20, 60)], [[], [], BOXES[0]])
    targets[:2] = {"image_id": 0}, {name: torch.zeros(0) for name in ("boxes", "masks", "keypoints", "area")}
    _, seen = run((images, targets), Augment(size=size, flip=1), **keys)
    assert seen[0] == {"image_id": 0}
    assert (seen[1]["boxes"].shape, seen[1]["masks"].shape) == ((0, 4), (0, 20, 20))
    assert len(seen[2]["labels"]) == (2 if size else 3)


@pytest.mark.parametrize("size", [None, 20])
def test_a_batch_may_have_no_object_at_all(size):
    batch = make_batch([(20, 20)] * 2, [[], []])
    assert_close(run(batch, Augment(size=size, flip=1, degrees=5, elastic_amplitude=1))[1], batch[1])


def test_lists_beside_the_images_are_targets_too():
    images, targets = make_batch()
    columns = {name: [target[name] for target in targets] for name in targets[0]}
    seen, (_, expected) = run({"image": images, **columns}, key="image"), run((images, targets))
    assert_close([{name: seen[name][index] for name in columns} for index in range(3)], expected)
    assert len(run({"image": images, **columns}, key="image", boxes="boxes")["boxes"][0]) == 3


@pytest.mark.parametrize("count", [2, 3])
def test_tv_tensors_are_found_in_any_nesting(count):
    images, targets = (part[:count] for part in make_batch())
    targets = [as_tv_tensors(*pair, "XYXY") for pair in zip(images, targets, strict=True)]
    pairs = [(target["where"], target["shapes"]) for target in targets]
    expected = [(target["where"], target["shapes"]) for target in run((images, targets))[1]]
    assert_close(run((images, {"deep": [pairs]}))[1]["deep"][0], expected)
    assert_close(run((images, [*zip(*pairs, strict=True)]))[1], [*zip(*expected, strict=True)])


@pytest.mark.parametrize("with_masks", [False, True])
def test_the_area_of_an_outline_stays_that_of_the_outline(with_masks):
    images, targets = make_batch([(60, 60)] * 4, [[[20, 20, 40, 40]]] * 4)
    for target in targets:
        target["masks"][:, 20:30, 20:30] = 0
        target["area"] = [300]
        target.pop("keypoints" if with_masks else "masks")
    _, seen = run((images, targets), Augment(size=120, degrees=45, seed=0))
    assert max(box_area(target["boxes"]) for target in seen) > 2000
    assert [target["area"].item() for target in seen] == pytest.approx([1200] * 4, rel=0.02)


def test_left_and_right_change_places_and_a_hidden_point_stays_hidden():
    images, targets = make_batch(SIZES[:1], [BOXES[0][:1]])
    targets[0]["keypoints"] = torch.tensor([[[5.0, 3, 2], [2, 4, 1], [0, 0, 0]]])
    _, (seen,) = run((images, targets), Augment(flip=1), flip_pairs=[(1, 2)])
    assert_close(seen["keypoints"], torch.tensor([[[55.0, 3, 2], [0, 0, 0], [58, 4, 1]]]))
    with pytest.warns(UserWarning, match="flip_pairs"):
        run((images, targets), Augment(flip=1), flip_pairs=None)


def test_each_view_has_its_own_targets():
    views, targets = run(make_batch(), Augment(size=20, crop_area=(0.2, 0.4), views=2, seed=3))
    assert not torch.equal(*views)
    for images, own in zip(views, targets, strict=True):
        for image, target in zip(images, own, strict=True):
            assert ((image[0] > 0.5) != target["masks"].any(0)).sum() < 12
            assert len(target["boxes"]) == len(target["labels"]) == len(target["masks"])


def test_a_stacked_mask_follows_but_coordinates_of_no_known_format_only_warn():
    images = torch.rand(2, 3, 4, 5)
    batch = {"image": images, "mask": images[:, 0], "masks": torch.ones(2, 7), "bbox": torch.rand(2, 4)}
    with pytest.warns(UserWarning, match=r"pass boxes='bbox', and otherwise boxes=\(\)"):
        seen = run(batch, Augment(flip=1), key="image")
    assert_close(seen, batch | {"image": images.flip(-1), "mask": images[:, 0].flip(-1)})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "GPUAugmentation")
        assert run(batch, Augment(flip=1), key="image", boxes=(), masks=())["mask"] is batch["mask"]


def test_boxes_of_another_format_pass_if_nothing_moves():
    targets = [{"boxes": torch.tensor([[0.5, 0.5, 0.2, 0.1]])}]
    assert_close(run((torch.rand(1, 3, 8, 8), targets), Augment(size=8, hue=0.1))[1], targets)


def test_annotations_follow_only_the_nearest_images():
    batch, flip = make_batch(), Augment(flip=1)
    flipped = run(batch, flip)
    assert_close(run({"a": batch, "b": batch}, flip, key="a.0"), {"a": flipped, "b": batch})

    callbacks = [GPUAugmentation(flip, key=key, flip_pairs=()) for key in ("a.0", "b.0")]
    make_trainer(*callbacks).fit(module := Recorder(), repeat({"a": batch, "b": batch}, 1))
    assert_close(module.seen["train"], [{"a": flipped, "b": flipped}])

    twice = (batch[0], batch[0], [{"boxes": target["boxes"]} for target in batch[1]])
    trainer = make_trainer(GPUAugmentation(flip, boxes="2.boxes"), GPUAugmentation(flip, key=1))
    trainer.fit(module := Recorder(), repeat(twice, 1))
    assert_close(module.seen["train"][0][2][0]["boxes"], flipped[1][0]["boxes"])
    with pytest.raises(ValueError, match="another GPUAugmentation"):
        make_trainer(GPUAugmentation(flip), GPUAugmentation(flip, key=1)).fit(Recorder(), repeat(twice, 1))


@pytest.mark.parametrize(
    ("entries", "settings", "message"),
    [
        ({"boxes": torch.tensor([[30.0, 4, 6, 8]])}, {}, r"'1.boxes'.*ends before it starts.*boxes=\(\)"),
        ({"boxes": torch.tensor([[0.1, 0.1, 0.5, 0.5]])}, {}, "between 0 and 1"),
        ({"boxes": [[1, 2, 3, 4]]}, {}, "found a list"),
        ({"masks": torch.ones(1, 60, 20)}, {}, r"masks of shape \[1, 60, 20\]"),
        ({"a": tv_tensors.KeyPoints([[1, 2]], canvas_size=(60, 20))}, {}, r"\(60, 20\).*EXIF"),
        ({"boxes": torch.tensor([[1.0, 2, 3, 4]])}, {"policy": "trivial"}, "cannot follow policy"),
    ],
)
def test_what_would_be_moved_wrongly_is_refused(entries, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(([torch.rand(3, 20, 60)], [entries]), Augment(flip=1, **settings))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [{}, {"size": 20}, {"size": 20, "views": 2}])
@pytest.mark.parametrize("has_targets", [False, True])
def test_on_cuda_targets_take_one_host_sync_a_batch_and_images_none(settings, has_targets):
    augment = Augment(crop_area=(0.1, 0.3), flip=0.5, degrees=10, shear=5, hue=0.1, seed=0, **settings)
    trainer = make_trainer(GPUAugmentation(augment, flip_pairs=[(0, 1)]), accelerator="cuda")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(module := SyncWatcher("warn"), repeat(make_batch()[: 1 + has_targets], 4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len(syncs) == 3 * has_targets, syncs
    if has_targets and "views" not in settings:
        targets = [target for _, own in module.seen["train"][1:] for target in own]
        assert all(value.is_cuda for target in targets for value in target.values())
        assert all(len(x["boxes"]) == len(x["labels"]) == len(x["masks"]) for x in targets)
        assert 0 < sum(len(target["boxes"]) for target in targets) < 18
