import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fulgurite.recipes.config.planning import plan
from fulgurite.recipes.wsddn.proposals import sam
from fulgurite.recipes.wsddn.proposals.source import best_near, method_of

from .samples import get, paint, photo, refusal


class SameColour(torch.nn.Module):
    """In SAM's place: a point's mask is all that has its colour, and it is sure of red ones."""

    def get_image_embeddings(self, pixels):
        return [pixels]

    def forward(self, image_embeddings, input_points, multimask_output):
        (pixels,), (x, y) = image_embeddings[0], input_points[0, :, 0].long().T
        colours = pixels[:, y, x].T
        masks = torch.where((pixels - colours[..., None, None]).abs().amax(1) < 0.5, 9.0, -9.0)
        return SimpleNamespace(pred_masks=masks[None, :, None], iou_scores=0.9 * (colours[:, 0] > 2))


def write_sam(folder):
    """A few thousand random weights, which give masks as crisp as a trained model's."""
    from transformers import Sam2Config, Sam2Model

    stages = {"blocks_per_stage": [1] * 4, "num_attention_heads_per_stage": [1] * 4}
    stages |= {"hidden_size": 4, "embed_dim_per_stage": [4, 8, 16, 32], "global_attention_blocks": []}
    stages["model_type"] = "sam2_hiera_det_model"
    vision = {"backbone_config": stages, "backbone_channel_list": [32, 16, 8, 4], "fpn_hidden_size": 16}
    decoder = {"hidden_size": 16, "mlp_dim": 8, "num_attention_heads": 1, "iou_head_hidden_dim": 8}
    config = Sam2Config(
        vision_config=vision, prompt_encoder_config={"hidden_size": 16}, mask_decoder_config=decoder
    )
    model = Sam2Model(config)
    for weight in model.mask_decoder.output_hypernetworks_mlps.parameters():
        torch.nn.init.normal_(weight, std=2)
    model.save_pretrained(folder)
    return str(folder)


def test_boxes_and_confidences_of_hand_made_masks():
    logits = torch.full((5, 128, 128), -9.0)
    logits[:4, 16:48, 32:96] = 9
    logits[1, 100, 3] = 9  # a speck
    logits[2, 24:40, 48:80] = -9  # a hole of a quarter
    logits[3, 16:48, 48:96] = 0.5  # three quarters are barely in it
    rows = sam.boxes_of_masks(logits, torch.full((5,), 0.8))
    assert rows[:4, :4].tolist() == [[0.25, 0.125, 0.75, 0.375]] * 4
    assert rows[:, 4].tolist() == pytest.approx([0.8, 0.8, 0.8 * 0.75**0.3, 0.8 * 0.25**0.5, 0])


def test_a_mask_of_more_pixels_than_int16_counts():
    assert sam.boxes_of_masks(torch.full((1, 512, 512), 9.0), torch.ones(1)).tolist() == [[0, 0, 1, 1, 1]]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_photo_gets_its_object_once_in_upright_full_size_pixels(batch_size, tmp_path, monkeypatch):
    class Batched(sam.SegmentAnything):
        def prepare(self):
            self._sam, self._batch_size, self._prompts = SameColour(), batch_size, 5

    monkeypatch.setattr("fulgurite.recipes.wsddn.proposals.source.SegmentAnything", Batched)
    sizes = [(300, 800), (600, 200), (90, 400), (30, 40)]
    photos = [paint(tmp_path, f"{place}.png", size) for place, size in enumerate(sizes)]
    (exif := Image.Exif())[0x112] = 6
    Image.open(photos[0].path).rotate(90, expand=True).save(photos[0].path, exif=exif)
    Image.open(photos[1].path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(photos[1].path)
    photos[3].path.write_text("no picture")
    *found, none = get(photos, sam="any", max_side=96, problems=(problems := []))
    for ((*box, confidence),), size, left in zip(found, sizes, (0.5, 0.25, 0.5), strict=False):
        fractions = np.divide(box, size[::-1] * 2)
        assert fractions == pytest.approx([left, 1 / 3, left + 0.25, 2 / 3], abs=0.02)
        assert 0.85 < confidence < 0.91
    assert not len(none) and [problem.split()[0] for problem in problems] == [str(photos[3].path)]


@pytest.mark.slow
def test_a_model_in_a_folder_proposes_once_for_each_setting_and_draws_no_random_number(tmp_path):
    photos, folder = [paint(tmp_path, f"{seed}.png", seed=seed) for seed in (0, 1)], write_sam(tmp_path / "m")
    state = torch.get_rng_state()
    found = get(photos, sam=folder, max_side=64)
    assert torch.equal(torch.get_rng_state(), state)
    for rows in found:
        assert len(rows) and (rows >= 0).all() and (rows <= (91, 47, 91, 47, 1)).all()
        assert rows.shape[1] == 5 and (rows[:, :4] % 1 == 0).all()

    weights = load_file(file := f"{folder}/model.safetensors")
    save_file({name: x for name, x in weights.items() if "iou_token" not in name}, file)
    assert all(map(np.array_equal, get(photos, sam=folder, max_side=64), found))  # from the cache
    assert "lack mask_decoder.iou_token" in refusal(photos, sam=folder, max_side=96)


def test_without_the_network_the_message_says_how_to_give_a_folder(tmp_path, monkeypatch):
    def download(*_, **__):
        raise ConnectionError("No route.\nMuch more about it.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    message = refusal([paint(tmp_path, "a.png")], sam="someone/sam")
    assert message.startswith("Cannot load propose.name=someone/sam: No route.\nGive ")
    for words in ("config.json and model.safetensors", "propose.name=FOLDER", "method=selective_search"):
        assert words in message
    assert not len(get([photo("gone.png", folder=tmp_path)], sam="someone/sam")[0])  # which needs no model


def test_a_folder_of_another_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "sam"}))
    assert "not SAM 2 or 2.1" in refusal([paint(tmp_path, "a.png")], sam=str(tmp_path))


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("backbone=dinov2", "Segment Anything"),
        ("backbone=tiny", "selective search"),
        ("preset=voc07_vgg16", "selective search"),
    ],
)
def test_the_default_method(setting, name):
    assert method_of(plan("train", ["recipe=wsddn", "data.root=a", setting]).config).name == name


@pytest.mark.parametrize(
    ("asked", "on_gpu", "loads", "columns", "is_taken"),
    [
        ("auto", True, True, 4, False),
        ("sam", False, True, 4, False),
        ("auto", False, True, 4, True),
        ("auto", True, True, 5, True),
        ("auto", True, False, 4, True),
    ],
)
def test_bare_boxes_near_the_data_give_way_where_sam_is_quick(
    asked, on_gpu, loads, columns, is_taken, tmp_path
):
    photos = [paint(tmp_path, "a.png")]
    np.savez(tmp_path / "proposals.npz", **{"a.png": np.array([[1, 2, 30, 40, 1]])[:, :columns]})
    method = sam.SegmentAnything(str(tmp_path), None, None, torch.device("cpu"), 1)
    method.on_gpu, method._sam = on_gpu, SameColour() if loads else None
    assert (best_near(photos, tmp_path, method, asked) is not None) == is_taken
