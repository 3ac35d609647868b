"""The files here have no `test_` in their names, so that only `make test-real` runs them."""

import pytest


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    from tests.real.servers import kubernetes_api

    with kubernetes_api(tmp_path_factory.mktemp("kubernetes")) as api:
        yield api


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    from tests.real.servers import object_store

    with object_store(tmp_path_factory.mktemp("seaweedfs")) as store:
        yield store
