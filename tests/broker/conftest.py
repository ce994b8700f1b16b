import pytest

from tests.support.servers import MissingServer, find_server


@pytest.fixture(scope="session", params=["redis", "valkey"])
def binary(request):
    """Each kind of server in turn. A plain `make test` may have only one of them."""
    try:
        return find_server(request.param)
    except MissingServer as error:
        pytest.skip(str(error))
