import stat

import pytest

from mqrl.errors import BadInput
from mqrl.gateway.endpoint import Endpoint
from mqrl.gateway.keys import gateway_secret, is_allowed, make_keys


@pytest.mark.parametrize(
    ("given", "address"),
    [
        (None, "tcp://127.0.0.1:5555"),
        ("6000", "tcp://127.0.0.1:6000"),
        (" TCP://LocalHost:6000/ ", "tcp://127.0.0.1:6000"),
        ("[::1]:6000", "tcp://[::1]:6000"),
    ],
)
def test_loopback_needs_no_keys(given, address):
    assert Endpoint.of(given) == Endpoint(address, None, False)


@pytest.mark.parametrize(
    "address", ["tcp://*:5555", "tcp://0.0.0.0:5555", "tcp://[::]:5555", "192.0.2.1:5555"]
)
def test_any_other_address_needs_keys_or_an_explicit_setting(address, tmp_path, monkeypatch):
    monkeypatch.setenv("MQRL_GATEWAY", address)
    with pytest.raises(BadInput, match="mqrl keys"):
        Endpoint.of()
    make_keys(tmp_path, ["a"])
    assert Endpoint.of(keys=str(tmp_path)).keys == tmp_path
    monkeypatch.setenv("MQRL_GATEWAY_INSECURE", "true")
    assert Endpoint.of().insecure


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1", "tcp://127.0.0.1:0", ":70000", "eth0:5555", "ipc://x:1"]
)
def test_an_address_that_cannot_be_judged_is_refused(address):
    with pytest.raises(BadInput, match="tcp://HOST:PORT"):
        Endpoint.of(address, insecure=True)


def test_missing_or_damaged_keys_are_refused(tmp_path):
    with pytest.raises(BadInput, match="`mqrl keys` makes it"):
        Endpoint.of(keys=str(tmp_path))
    (tmp_path / "gateway.secret").write_text("short")
    with pytest.raises(BadInput, match="holds no CURVE key"):
        Endpoint.of(keys=str(tmp_path))


def test_keys_are_private_and_never_replaced(tmp_path):
    [first] = make_keys(tmp_path / "keys", ["rig-1"])
    folder, secret = first.parent, gateway_secret(first.parent)
    [second] = make_keys(folder, ["rig-2"])
    for names in (["rig-3", "rig-1"], ["rig-3", "rig-3"], ["../rig"]):
        with pytest.raises(BadInput):
            make_keys(folder, names)
    assert gateway_secret(folder) == secret
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 5
    (folder / "rig-1.allowed").unlink()
    assert [is_allowed(folder, file.read_bytes().split()[1]) for file in (first, second)] == [False, True]
