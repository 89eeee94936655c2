import hashlib

import pytest

from fulgurite.recipes.system.hub import HubError, fetch

CHECKSUM = hashlib.sha256(b"weights").hexdigest()


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Whether each one was forced. The cache is ``tmp_path``."""
    made = []

    def download(_, name, force_download):
        made.append(force_download)
        if name == "absent":
            raise ConnectionError("No route.\nMuch more about it.")
        (tmp_path / name).write_bytes(b"weights")
        return str(tmp_path / name)

    def cached(_, name):
        return str(tmp_path / name) if (tmp_path / name).exists() else None

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    return made


@pytest.mark.parametrize("checksum", [None, CHECKSUM])
def test_a_file_is_asked_for_once(checksum, downloads, tmp_path):
    assert fetch("a/b", "file", checksum) == fetch("a/b", "file", checksum) == tmp_path / "file"
    assert downloads == [False]


def test_a_damaged_copy_in_the_cache_is_replaced(downloads, tmp_path):
    (tmp_path / "file").write_bytes(b"wei")
    assert fetch("a/b", "file", CHECKSUM).read_bytes() == b"weights" and downloads == [True]


def test_another_file_and_a_failure_give_their_cause(downloads):
    with pytest.raises(HubError, match=f"{CHECKSUM}, not 00"):
        fetch("a/b", "file", "00")
    with pytest.raises(HubError, match=r"^No route\.$"):
        fetch("a/b", "absent")
