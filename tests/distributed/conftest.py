import pytest
from ranks import stop_worlds


@pytest.fixture(scope="session", autouse=True)
def worlds():
    yield
    stop_worlds()
