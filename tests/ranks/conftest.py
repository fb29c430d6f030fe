import pytest

from tests.forking import reserved_port


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number
