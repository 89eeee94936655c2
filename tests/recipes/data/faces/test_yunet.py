import hashlib

import numpy as np
import pytest

from fulgurite.recipes.data.faces import yunet
from fulgurite.recipes.errors import UserError


class Network:
    def setInputSize(self, size):
        self.size = size

    def detect(self, pixels):
        assert self.size == pixels.shape[1::-1]
        return 1, np.full((1, 15), pixels[0, 0, 0], np.float32) if pixels.any() else None


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The Hub's file, which is not in its cache."""
    (file := tmp_path / "hub.onnx").write_bytes(b"weights")

    def download(repository, name, force_download):
        assert (repository, name) == (yunet.REPOSITORY, yunet.FILE)
        if not file.exists():
            raise FileNotFoundError("offline")
        return str(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(yunet, "_open", yunet._open.__wrapped__)
    monkeypatch.delenv(yunet.VARIABLE, raising=False)
    return file


def test_the_hubs_file_is_used_only_with_its_checksum(hub, monkeypatch):
    monkeypatch.setattr(yunet.YuNet, "_create", lambda self: Network())
    with pytest.raises(UserError, match=f"not {yunet.SHA256}"):
        yunet.detector()
    monkeypatch.setattr(yunet, "SHA256", hashlib.sha256(b"weights").hexdigest())
    detector = yunet.detector()
    assert detector(np.zeros((4, 6, 3), np.uint8)).shape == (0, 15)
    assert detector(np.full((4, 6, 3), (1, 2, 3), np.uint8))[0, 0] == 3  # it takes BGR


def test_without_the_hub_the_error_names_the_variable(hub):
    hub.unlink()
    with pytest.raises(UserError, match=r"(?s)offline.*FULGURITE_FACE_DETECTOR.*data\.align=false"):
        yunet.detector()


@pytest.mark.parametrize(
    ("name", "words"), [("hub.onnx", "not the face detector"), ("no.onnx", "Cannot read")]
)
def test_the_variables_file_goes_first_and_a_bad_one_is_named(hub, monkeypatch, name, words):
    monkeypatch.setenv(yunet.VARIABLE, str(hub.with_name(name)))
    with pytest.raises(UserError, match=words) as error:
        yunet.detector()
    assert name in str(error.value)
