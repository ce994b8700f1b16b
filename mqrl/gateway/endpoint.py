"""Where a gateway listens, and whom it admits. Like the URL of Redis, this belongs to a host, not a run."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from mqrl.config.paths import expand_home
from mqrl.errors import BadInput

DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"

_ADDRESS = re.compile(r"(?:tcp://)?(?:(\[[0-9a-f:.]+\]|[^:/\[\]]+):)?([0-9]{1,5})/?", re.IGNORECASE)
_NAMES = {"*": "0.0.0.0", "localhost": "127.0.0.1"}
_FLAGS = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


@dataclass(frozen=True)
class Endpoint:
    """A gateway's address, and the keys that its clients need."""

    address: str
    keys: Path | None  # a folder that `mqrl keys` made
    insecure: bool

    @classmethod
    def of(cls, bind: str | None = None, keys: str | None = None, *, insecure: bool = False) -> "Endpoint":
        """Builds an endpoint from flags, and from environment variables for those that are not given.

        Raises BadInput if other machines could connect without keys, unless that is expressly allowed.
        """
        address, loopback = _address(bind or os.environ.get("MQRL_GATEWAY") or DEFAULT_ADDRESS)
        keys = keys or os.environ.get("MQRL_GATEWAY_KEYS")
        if (flag := os.environ.get("MQRL_GATEWAY_INSECURE", "").strip().lower()) not in _FLAGS:
            raise BadInput(f"MQRL_GATEWAY_INSECURE is true or false, not {flag[:40]!r}.")
        endpoint = cls(address, expand_home(keys).absolute() if keys else None, insecure or _FLAGS[flag])
        if not (loopback or endpoint.keys or endpoint.insecure):
            raise BadInput(
                f"Other machines can reach {address}, so the gateway needs keys. Make them with `mqrl keys "
                "FOLDER`, and give --keys FOLDER or MQRL_GATEWAY_KEYS. To let anyone in, unencrypted, "
                "give --insecure or MQRL_GATEWAY_INSECURE=true."
            )
        if endpoint.keys:
            from mqrl.gateway.keys import gateway_secret  # few commands need ZeroMQ

            gateway_secret(endpoint.keys)
        return endpoint

    def export(self) -> None:
        """Sets the environment variables from which child processes build the same endpoint."""
        os.environ["MQRL_GATEWAY"] = self.address
        os.environ["MQRL_GATEWAY_KEYS"] = str(self.keys or "")
        os.environ["MQRL_GATEWAY_INSECURE"] = str(self.insecure)

    def __str__(self) -> str:
        return f"{self.address}, for the clients with keys in {self.keys}" if self.keys else self.address


def _address(text: str) -> tuple[str, bool]:
    """Returns the address as ZeroMQ takes it, and whether only this machine can reach it."""
    try:
        if not (found := _ADDRESS.fullmatch(text.strip())) or not 0 < int(found[2]) < 65536:
            raise ValueError
        name = (found[1] or "localhost").lower()
        host = ipaddress.ip_address(_NAMES.get(name, name).strip("[]"))
    except ValueError:
        raise BadInput(
            f"A gateway cannot listen on {text[:80]!r}. Give tcp://HOST:PORT, such as {DEFAULT_ADDRESS}; "
            "HOST is an IP address of this machine, localhost, or * for all."
        ) from None
    return f"tcp://{host if host.version == 4 else f'[{host}]'}:{int(found[2])}", host.is_loopback
