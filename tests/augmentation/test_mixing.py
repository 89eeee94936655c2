import pytest
import scipy.stats
import torch
from torch.testing import assert_close
from torchvision.transforms import v2

from fulgurite import Augment

from .samples import applied, photos


def test_mixup_is_torchvisions(device):
    images, mixup = photos(3), v2.MixUp(num_classes=2)
    expected = mixup.transform(images / 255, {"lam": 0.7, "labels": None, "batch_size": 3})
    assert_close(applied(images, device, mix=[0.3] * 3), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_cutmix_is_torchvisions(device, memory_format):
    images = photos(3, 31, 43).contiguous(memory_format=memory_format)
    settings = {"box": (2, 5, 40, 22), "lam_adjusted": 0.5, "labels": None, "batch_size": 3}
    result = applied(images, device, mix=[0.5] * 3, cutmix=[[2.0, 5, 40, 22]] * 3)
    assert_close(result, v2.CutMix(num_classes=2).transform(images / 255, settings))
    assert result.is_contiguous(memory_format=memory_format)


def test_a_labels_share_is_its_images_share_of_the_pixels(device):
    labels = torch.arange(24, device=device) % 3
    images = torch.eye(3, device=device)[labels][..., None, None].expand(-1, -1, 9, 14)
    augment = Augment(mixup=0.8, cutmix=1, mix_probability=0.8)
    params = augment.sample(images)
    shown = augment(images, params).mean((2, 3))
    assert_close(augment.mix_labels(labels, params, 3), shown)
    assert_close(augment.mix_labels(images[..., 0, 0].bool(), params), shown)
    first, second, weight = augment.pair_labels(labels, params)
    eye = torch.eye(3, device=device)
    assert_close(eye[second].lerp(eye[first], weight[:, None]), shown)
    is_cut = (params.cutmix[:, 2:] > params.cutmix[:, :2]).all(1)
    assert is_cut.any() and params.mix[~is_cut].any() and not params.mix.all()


@pytest.mark.parametrize("alpha", [0.02, 0.2, 1, 8])
def test_the_share_follows_the_beta_distribution(alpha):
    shares = Augment(mixup=alpha).sample(torch.empty(20_000, 1, 1, 1)).mix
    for place in (0.01, 0.1, 0.35, 0.5, 0.8, 0.99):
        assert (shares < place).float().mean() == pytest.approx(
            scipy.stats.beta.cdf(place, alpha, alpha), abs=0.012
        )


def test_cutmix_covers_as_much_as_torchvisions():
    cutmix, images = v2.CutMix(num_classes=2), torch.empty(1, 1, 30, 50)
    theirs = torch.tensor([1 - cutmix.make_params([images])["lam_adjusted"] for _ in range(2000)])
    ours = Augment(cutmix=1).sample(images.expand(20_000, -1, -1, -1)).mix
    assert_close(torch.std_mean(ours), torch.std_mean(theirs), atol=0.012, rtol=0)


def test_labels_stay_in_eval_mode_and_are_checked_in_training():
    augment, images, labels = Augment(mixup=1), photos(2), torch.tensor([0, 5])
    params = augment.sample(images)
    for arguments, words in [
        ((labels,), "needs num_classes"),
        ((labels, 5), "up to 5"),
        ((labels[:1], 9), "a row"),
    ]:
        with pytest.raises(ValueError, match=words):
            augment.mix_labels(arguments[0], params, *arguments[1:])
    assert_close(augment.mix_labels(labels[:, None], params, 9), augment.mix_labels(labels, params, 9))
    with pytest.raises(ValueError, match="Integer labels are class indices"):
        augment.mix_labels(labels.view(2, 1, 1).expand(2, 13, 18), params, 9)
    params = augment.eval().sample(images)
    assert augment.mix_labels(labels, params) is augment.pair_labels(labels, params) is labels


@pytest.mark.parametrize("alphas", [(0.05, 0), (0, 1), (0.8, 2)])
def test_both_paths_draw_the_same_boxes_and_shares(device, alphas, monkeypatch):
    settings = {"size": (30, 47), "crop_area": (0.1, 1), "erase": 0.5, "mix_probability": 0.8, "seed": 0}
    images = [torch.empty(1, 9 + index % 50, 70 - index % 61, device=device) for index in range(150)]

    def draws():
        params = Augment(mixup=alphas[0], cutmix=alphas[1], **settings).sample(images)
        return params.window, params.erase, params.mix, params.cutmix

    drawn = draws()
    monkeypatch.setenv("FULGURITE_BACKEND", "torch")
    assert_close(drawn, draws(), atol=5e-4, rtol=0)
