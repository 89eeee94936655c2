import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def as_large(monkeypatch):
    """Small files take the path of those with millions of records."""
    monkeypatch.setattr("fulgurite.data.recordio.index.FULL_SCAN_RECORDS", 0)
    monkeypatch.setattr("fulgurite.data.recordio.index._SPOT_CHECKS", 20)
    monkeypatch.setattr("fulgurite.data.recordio.headers._CHUNK_RECORDS", 7)
    monkeypatch.setattr("fulgurite.data.recordio.headers._CLOSE_BYTES", 100)
    monkeypatch.setattr("fulgurite.data.recordio.offsets._SEARCH_BYTES", 52)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("as_large")
