import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fulgurite import CSCMLoss, CSCMWeighting
from fulgurite.functional import cscm_weights

from ..ops.references import random_regions


def test_the_schedule_counts_training_calls_and_survives_a_checkpoint():
    maps, *rest = random_regions(2, 3, (21, 30), 40)
    weighted = cscm_weights(maps, *rest, area_sqrt=False, continuous=True)
    ones = torch.ones(40, 3), *weighted[1:]
    assert not torch.equal(weighted[0], ones[0])
    saved = None
    for active in (False, True, True, False):
        weighting = CSCMWeighting(start_batch=1, stop_batch=3, area_sqrt=False, continuous=True)
        if saved:
            weighting.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
        for training in (False, True):
            assert weighting.active == active
            assert_close(
                weighting.train(training)(maps if active else None, *rest), weighted if active else ones
            )
        torch.save(weighting.state_dict(), saved := io.BytesIO())


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("end", [(40, 30), (39.7, 29.5), (40.001, 30)])
def test_an_object_in_the_corner_gets_its_box(device, continuous, padded, end):
    maps, labels = torch.zeros(1, 1, 30 + 5 * padded, 40 + 9 * padded), torch.ones(1, 1)
    maps[..., 14:30, 20:40] = 1
    rois = torch.tensor([[0, 20, 14, *end], [0, 26, 18, 33, 25], [0, 12, 8, 19, 13]])
    inputs = [maps, labels, labels, rois, *[torch.tensor([[30, 40]])] * padded]
    weights = CSCMWeighting(continuous=continuous)(*(x.to(device) for x in inputs))[0]
    assert weights[0] == 1 and (weights[1:] <= 0).all()


def test_inclusive_boxes_get_the_weights_of_the_op(device):
    maps, labels, predictions, rois = (x.to(device) for x in random_regions(2, 3, (21, 30), 60))
    rois[:, 3:] = rois[:, 3:].minimum(rois.new_tensor([29, 20]))
    rois[:5, 3] = 31  # outside in either form
    inputs = maps, labels, predictions, rois
    assert_close(CSCMWeighting()(*inputs), cscm_weights(*inputs), rtol=0, atol=0)


def test_a_pickle_without_the_box_form_has_inclusive_boxes():
    del (weighting := CSCMWeighting()).continuous
    inputs = random_regions(2, 3, (21, 30), 40)
    assert_close(pickle.loads(pickle.dumps(weighting))(*inputs), CSCMWeighting()(*inputs))


def test_schedule_mistakes_are_named():
    with pytest.raises(ValueError, match="stop_batch must be at least 5"):
        CSCMWeighting(start_batch=5, stop_batch=2)
    with pytest.raises(ValueError, match="maps is None"):
        CSCMWeighting()(None, *random_regions(1, 1, (5, 5), 2)[1:])


def test_the_loss_matches_its_formula():
    scores, weights = torch.rand(11, 3).double().div(11).requires_grad_(), torch.rand(11, 3).double() * 2 - 1
    positives, negatives, index = (
        torch.rand(2, 3).round().double(),
        torch.zeros(2, 3).double(),
        torch.arange(11) % 2,
    )
    weights[:2] = weights[:2].abs()
    expected = sum(
        F.binary_cross_entropy(
            (scores * (sign * weights).relu())[index == image].sum(0), labels[image], reduction="sum"
        )
        for image in range(2)
        for sign, labels in ((1, positives), (-1, negatives))
    )
    loss = CSCMLoss()(scores, weights, positives, negatives, index.float())
    assert_close(loss, expected / 2)
    assert_close(torch.autograd.grad(loss, scores), torch.autograd.grad(expected / 2, scores))


def test_weights_of_one_give_the_plain_loss():
    scores, labels = torch.rand(6, 3) / 6, torch.tensor([[1.0, 0, 1]])
    loss = CSCMLoss()(scores, torch.ones(6, 3), labels, labels * 0, torch.zeros(6, dtype=torch.int64))
    assert_close(loss, F.binary_cross_entropy(scores.sum(0), labels[0], reduction="sum"))


@pytest.mark.parametrize(("score", "label", "direction"), [(0.5000001, 0, 1), (1e-20, 1, -1), (0, 1, -1)])
def test_sums_at_either_end_keep_their_gradient(score, label, direction):
    scores, labels = torch.full((2, 1), float(score), requires_grad=True), torch.tensor([[label], [1]])
    loss = CSCMLoss()(scores, torch.ones(2, 1), labels, labels * 0, torch.zeros(2))  # image 1 has no boxes
    loss.backward()
    assert loss.isfinite() and scores.grad.isfinite().all()
    assert (direction * scores.grad > 1e6).all()


@pytest.mark.parametrize("broken", [torch.inf, torch.nan])
def test_weight_zero_leaves_out_a_score_that_is_not_finite(broken):
    scores, labels = torch.tensor([[0.25], [broken]], requires_grad=True), torch.ones(1, 1)
    loss = CSCMLoss()(scores, torch.tensor([[1.0], [0]]), labels, labels * 0, torch.zeros(2))
    assert_close(loss, -torch.tensor(0.25).log())
    assert_close(torch.autograd.grad(loss, scores)[0], torch.tensor([[-4.0], [0]]))


def test_loss_mistakes_are_named():
    scores, labels = torch.rand(4, 3), torch.ones(2, 3)
    with pytest.raises(ValueError, match=r"weights must have shape \[4, 3\]"):
        CSCMLoss()(scores, scores.T, labels, labels, torch.zeros(4))
    with pytest.raises(ValueError, match="image_index must name a row"):
        CSCMLoss()(scores, scores, labels, labels, torch.arange(4))
