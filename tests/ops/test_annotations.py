from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fulgurite import Augment
from fulgurite.ops.augment import elastic

IMAGE = 41, 58
AFFINE = {"degrees": 30, "max_shift": 4, "max_zoom": 1.3, "flip": 0.5}
ELASTIC = {"elastic_amplitude": 6, "elastic_radius": 6}
CASES = {
    "affine": AFFINE,
    "elastic": AFFINE | ELASTIC,
    "padded": AFFINE | ELASTIC | {"size": (52, 63)},
    "cropped": AFFINE | {"size": (38, 47)},
    "resized": AFFINE | {"size": (47, 40), "resize": True},
    "resized crop": AFFINE | ELASTIC | {"size": (44, 50), "crop_area": (0.5, 1), "antialias": False},
    "edge": AFFINE | {"size": (30, 33), "padding": "edge"},
}
each_case = pytest.mark.parametrize("strengths", CASES.values(), ids=CASES)


def coordinate_images(count, device):
    """Images whose two channels hold each pixel centre's own x and y."""
    y, x = torch.meshgrid(torch.arange(IMAGE[0]) + 0.5, torch.arange(IMAGE[1]) + 0.5, indexing="ij")
    return torch.stack([x, y]).expand(count, -1, -1, -1).to(device)


def bounds(mask):
    rows, columns = mask.nonzero().T
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()


@each_case
def test_points_land_on_the_pixels_that_show_them(device, strengths):
    augment, images = Augment(**strengths), coordinate_images(2, device)
    params = augment.sample(images)
    output = augment(images, params)
    rows, columns = (torch.arange(side // 2 - 4, side // 2 + 4, device=device) for side in output.shape[2:])
    shown = output[:, :, rows, columns].transpose(1, 2)
    expected = (torch.stack([columns, rows], 1) + 0.5).expand(2, -1, -1)
    assert_close(augment.move_points(shown, params, IMAGE), expected, atol=0.02, rtol=0)


@each_case
def test_boxes_bound_their_moved_masks(strengths):
    augment, masks = Augment(**strengths), torch.zeros(16, *IMAGE, dtype=torch.bool)
    masks[:, 12:27, 17:44] = True
    params = augment.sample(masks[:, None].float())
    boxes = augment.move_boxes(torch.tensor([17, 12, 44, 27]).expand(16, 4), params, IMAGE)
    expected = torch.stack([bounds(mask) for mask in augment.move_masks(masks, params)])
    whole = (boxes[:, :2] > 0).all(1) & (boxes[:, 2:] < torch.tensor(augment.size or IMAGE).flip(0)).all(1)
    assert_close(boxes[whole], expected[whole], atol=1.5, rtol=0)
    assert (boxes[:, :2] < expected[:, :2] + 1.5).all() and (boxes[:, 2:] > expected[:, 2:] - 1.5).all()
    assert whole.any()


@each_case
def test_masks_take_the_nearest_pixel_and_never_blend(strengths):
    augment, images = Augment(**strengths), coordinate_images(3, "cpu")
    params = augment.sample(images)
    masks = augment.move_masks(images.long() * 1000, params)
    on_image = (augment(torch.ones_like(images), params) > 0.9999) & (masks > 0)
    assert masks.dtype == torch.int64
    assert not (masks % 1000).any()
    assert on_image.float().mean() > 0.4
    assert (masks / 1000 + 0.5 - augment(images, params))[on_image].abs().max() < 0.51


def test_lists_give_what_tensors_give():
    augment = Augment(**AFFINE, **ELASTIC)
    params = augment.sample(coordinate_images(3, "cpu"))
    boxes = torch.rand(3, 4, 5) * 15 + torch.tensor([0, 0, 20, 20, 0])
    masks = torch.randint(5, (3, 2, *IMAGE), dtype=torch.uint8)
    for move in (augment.move_boxes, augment.move_points):
        whole = move(boxes, params, IMAGE)
        assert torch.equal(whole[..., 4], boxes[..., 4])
        moved = move([boxes[0], boxes[1, :0], boxes[2, 1]], params, IMAGE)
        assert_close(moved, [whole[0], whole[1, :0], whole[2, 1]])
    whole = augment.move_masks(masks, params)
    assert_close(
        augment.move_masks([masks[0], masks[1, :0], masks[2, 1]], params),
        [whole[0], whole[1, :0], whole[2, 1]],
    )


def test_a_flip_mirrors_boxes_exactly():
    augment = Augment(flip=1)
    params = augment.sample(coordinate_images(1, "cpu"))
    assert augment.move_boxes(torch.tensor([[0, 3, 10, 41]]), params, IMAGE).tolist() == [[48, 3, 58, 41]]


def test_a_box_that_the_crop_removes_has_no_area():
    augment = Augment(size=(20, 20))
    params = replace(augment.sample(coordinate_images(1, "cpu")), angle=torch.tensor([0.5]))
    x1, y1, x2, y2 = augment.move_boxes(torch.tensor([[0.0, 15, 5, 25]]), params, IMAGE)[0]
    assert (x1, y1) == (x2, y2)


def test_bad_annotations_are_named():
    augment = Augment()
    params = augment.sample(coordinate_images(2, "cpu"))
    with pytest.raises(ValueError, match=r"boxes must have shape \[2, ..., 4\]"):
        augment.move_boxes(torch.zeros(5, 4), params, IMAGE)
    with pytest.raises(ValueError, match=r"boxes\[1\] must have 4 coordinates"):
        augment.move_boxes([torch.zeros(1, 4), torch.zeros(4, 2)], params, IMAGE)
    with pytest.raises(ValueError, match="points has 1 entries for 2 images"):
        augment.move_points([torch.zeros(1, 2)], params, IMAGE)
    with pytest.raises(ValueError, match="masks must have shape"):
        augment.move_masks(torch.zeros(IMAGE), params)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.bool, torch.float16])
def test_masks_keep_any_dtype(dtype):
    augment, masks = Augment(flip=1), torch.randint(40_000, (2, 3, 5))
    moved = augment.move_masks(masks.to(dtype), augment.sample(masks[:, None].float()))
    assert moved.dtype == dtype
    assert moved.tolist() == masks.flip(2).to(dtype).tolist()


def test_a_box_of_no_height_keeps_its_width():
    params = Augment().sample(coordinate_images(1, "cpu"))
    assert Augment().move_boxes(torch.tensor([[1, 2, 8, 2]]), params, IMAGE).tolist() == [[1, 2, 8, 2]]


def test_torchs_default_dtype_changes_nothing():
    """Lightning's "-true" precisions change it within a step."""
    images, boxes = coordinate_images(1, "cpu"), torch.tensor([[5.0, 6, 30, 31]])

    def moved():
        elastic._blur_matrix.cache_clear()
        augment = Augment(**AFFINE, **ELASTIC, crop_area=(0.5, 1), erase=1, mean=0.3, seed=0)
        params = augment.sample(images)
        return augment(images, params), augment.move_boxes(boxes, params, IMAGE)

    expected = moved()
    torch.set_default_dtype(torch.bfloat16)
    try:
        results = moved()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results, expected, atol=0, rtol=0)
