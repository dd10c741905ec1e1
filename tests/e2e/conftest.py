import pytest

from support.simulator import Simulator


@pytest.fixture(scope="module")
def shared_engine():
    with Simulator() as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.reset()
    return shared_engine
