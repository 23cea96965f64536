import pytest

from tests.helpers import train


@pytest.fixture(scope="session")
def baseline(tmp_path_factory, small):
    """Twenty unbroken steps on one rank, in one micro-batch each."""
    return train(tmp_path_factory.mktemp("baseline"), *small)
