import pytest


@pytest.fixture(autouse=True)
def own_key_file(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("WARPWIRE_JOB_KEY", raising=False)
