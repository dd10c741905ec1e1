import httpx
import pytest

from support.simulator import Simulator


@pytest.fixture(scope="session")
def two_ranks():
    with Simulator("--dp-size", 2) as simulator, httpx.Client(base_url=simulator.url) as client:
        client.timeout = 30
        yield simulator, client


@pytest.fixture
def engine(two_ranks):
    two_ranks[0].reset()
    return two_ranks[0]


@pytest.fixture
def http(two_ranks, engine):
    return two_ranks[1]
