from tests.fleet.conftest import shell

__all__ = ["shell"]
