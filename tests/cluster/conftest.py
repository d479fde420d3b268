import pytest


@pytest.fixture(scope="module")
def client():
    """Two worker processes on 127.0.0.1. One that is killed is started again."""
    pytest.importorskip("distributed")
    from fgc.runtime.cluster.workers import local

    with local(2) as client:
        yield client
