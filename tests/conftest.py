from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "cases"


@pytest.fixture(scope="session")
def shared_data():
    """The path of a reference data set. These belong to other people and are not in the repository."""

    def get_path(name):
        if not (SHARED / "data" / name).exists():
            pytest.skip(f"{name} is third-party data, expected in ../shared/cases/data")
        return SHARED / "data" / name

    return get_path
