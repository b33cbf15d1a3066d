from pathlib import Path

import pytest

from yolomods.data.shapes import generate_shapes

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Real data and a reference checkpoint, which are not part of the repository."""
    if not (SHARED / "reference").is_dir():
        pytest.skip("needs the real data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A tiny generated data set: 12 pictures to train on, and an odd number to score."""
    return generate_shapes(tmp_path_factory.mktemp("shapes") / "data", train=12, val=5, size=96)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
