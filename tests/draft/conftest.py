import pytest

from tests.generation.models import export_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A chat model's artifact, which no test changes, and its oracle."""
    return export_tiny(tmp_path_factory.mktemp("draft"))
