import pytest

from tests.preparing.support import SMALL_PARTS


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("input_pipeline._src.preparing.preparation.PartSizes", SMALL_PARTS)
