from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import nms

from fulgurite import Augment
from fulgurite.recipes.wsddn import inference
from fulgurite.recipes.wsddn.batches import BatchRequest, PhotoReader, Scales, ViewCache
from fulgurite.recipes.wsddn.features import FeatureExtractor
from fulgurite.recipes.wsddn.model.trunk import TinyTrunk
from fulgurite.recipes.wsddn.photos import GroundTruth, Photo

from .model.samples import CHANNELS, CLASSES, detector, random_boxes

SCALES = Scales([40, 56], 90, 4)
SETTINGS = inference.InferenceSettings(SCALES, flip=True, nms=0.3, detections=100)
BOX = np.array([[20, 10, 70, 50]], np.float32)


@pytest.fixture
def photo(tmp_path):
    """White within ``BOX``, and black around it."""
    pixels = np.zeros((90, 150, 3), np.uint8)
    pixels[10:50, 20:70] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return Photo(tmp_path / "a.png", "a.png", "a", (90, 150), (1,))


@pytest.mark.parametrize(
    ("size", "wanted"), [((300, 400), (40, 56)), ((5000, 1000), (88, 16)), ((1, 900), (8, 88))]
)
def test_the_shorter_side_is_the_scale_unless_the_longer_passes_its_limit(size, wanted):
    assert SCALES.view(Photo(Path(), "", "", size), 40, False).size == wanted


@given(seed=st.integers(0, 99), count=st.integers(1, 60), max_boxes=st.integers(1, 30))
def test_suppression_equals_nms_class_by_class(seed, count, max_boxes):
    torch.manual_seed(seed)
    boxes, scores = random_boxes(count) * 99, torch.rand(count, 3) ** 9
    kept = [(scores[i, c].item(), c, i) for c in range(3) for i in nms(boxes, scores[:, c], 0.3).tolist()]
    wanted = sorted((each for each in kept if each[0] > 1e-5), reverse=True)[:max_boxes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inference, "_FIRST_CANDIDATES", 4)
        found = inference.apply_nms(boxes, scores, 0.3, max_boxes)
    assert list(zip(found.scores.tolist(), found.labels.tolist(), strict=True)) == [
        each[:2] for each in wanted
    ]
    np.testing.assert_array_equal(found.boxes, boxes[[each[2] for each in wanted]])
    np.testing.assert_array_equal(found.top_boxes, boxes[scores.argmax(0)])


def test_boxes_of_all_scales_and_mirrors_come_back_in_the_photos_pixels(photo):
    extractor = FeatureExtractor(TinyTrunk(channels=CHANNELS), Augment(), ViewCache())
    (batch,) = PhotoReader([photo], [BOX], CLASSES).read(SETTINGS.requests([photo], 3))
    assert len({views[0] for views in batch.rounds}) == 4
    ((_, found),) = SETTINGS.detect(batch, [photo], extractor, detector().eval())
    np.testing.assert_allclose(found.top_boxes, BOX.repeat(CLASSES, 0), atol=1e-4)
    np.testing.assert_allclose(found.agreement, 1, atol=1e-4)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("distort", [False, True])
def test_proposals_move_with_the_image(photo, mirrored, distort, device):
    augment = Augment(max_shift=5, max_zoom=1.3, seed=0)
    extractor = FeatureExtractor(TinyTrunk().to(device), augment, ViewCache())
    (batch,) = PhotoReader([photo], [BOX], CLASSES).read(
        [BatchRequest([0], [[SCALES.view(photo, 56, mirrored)]])]
    )
    seen = extractor(batch.to(device), batch.rounds[0], distort=distort)
    rows, columns = (seen.images[0][0, 0].cpu() > 0.5).nonzero().T
    white = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
    box = seen.regions.boxes[0, 0].cpu() * torch.tensor([88, 56] * 2)
    torch.testing.assert_close(box, white, atol=0.8, rtol=0)
    assert (abs(box[3] - 50 * 56 / 90) > 0.01) == distort


def test_kept_features_spare_the_pixels_and_stay_within_their_room(photo):
    small, large = (SCALES.view(photo, side, False) for side in (40, 56))
    extractor = FeatureExtractor(TinyTrunk(frozen=True), Augment(), ViewCache(16 * 10 * 16 * 4))
    reader, request = (
        PhotoReader([photo], [BOX], CLASSES, extractor.cache),
        BatchRequest([0], [[small], [large]]),
    )
    passes = []
    for sizes in ([small.size, large.size], [large.size]):
        (batch,) = reader.read([request])
        assert batch.sizes == {photo.path: sizes}
        passes.append([extractor(batch, views).features[0] for views in batch.rounds])
    torch.testing.assert_close(*passes, rtol=0, atol=0)


def test_nothing_is_found_in_a_photo_without_proposals(photo):
    extractor = FeatureExtractor(TinyTrunk(channels=CHANNELS), Augment(), ViewCache())
    (batch,) = PhotoReader([photo], [BOX[:0]], CLASSES).read(SETTINGS.requests([photo], 1))
    ((_, found),) = SETTINGS.detect(batch, [photo], extractor, detector().eval())
    assert len(found.boxes) == 0 and not found.top_boxes.any() and not found.top_scores.any()


def test_drawn_boxes_lead_a_training_batch_and_confidences_follow_their_boxes(photo):
    boxes = np.float32([[30, 9, 75, 45], [0, 0, 15, 9]])
    drawn = GroundTruth(boxes, np.int64([3, 1]), difficult=np.array([False, True]))
    photos = [replace(photo, drawn=drawn), replace(photo, truth=drawn)]
    reader = PhotoReader(photos, [np.float32([[15, 18, 60, 90, 0.25]])] * 2, CLASSES)
    requests = [BatchRequest([0, 1], [[SCALES.view(photo, 40, False)] * 2])]
    ((trained,), (scored,)) = replace(reader, training=True).read(requests), reader.read(requests)
    wanted = torch.tensor([[0.2, 0.1, 0.5, 0.5], [0.1, 0.2, 0.4, 1], [0.1, 0.2, 0.4, 1]])
    torch.testing.assert_close(trained.regions.boxes[trained.regions.valid], wanted)
    assert trained.regions.confidence[trained.regions.valid].tolist() == [1, 0.25, 0.25]
    assert trained.regions.drawn.tolist() == [[3], [-1]]
    assert scored.regions.drawn is None and scored.regions.counts == [1, 1]
