import pytest


@pytest.fixture(autouse=True)
def no_peer_is_started(monkeypatch):
    """Starting a peer installs it, which takes minutes, and goes unnoticed where it is installed already."""

    def refuse(peer, _requirements):
        pytest.fail(f"A test started the peer {peer}.")

    monkeypatch.setattr("benchmarks.peers.peer.offline_python", refuse)
