"""The version key, which names the newest published version, and the cache of recent versions' bytes."""

from collections.abc import Mapping
from dataclasses import dataclass

import google_crc32c

from mqrl.broker.connection import Broker
from mqrl.store.layout import PARTS, Bundle


@dataclass(frozen=True)
class Version:
    """A published version, as the version key describes it."""

    bundle: Bundle
    update: int  # how many updates made these weights

    @property
    def number(self) -> int:
        return self.bundle.number

    @property
    def hashed(self) -> bool:
        """Whether its SHA-256 is known yet. A large version is published before that."""
        return all(self.bundle.hashes.values())

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> "Version":
        hashes = {part: fields[part] for part in PARTS["versions"]}
        return cls(
            Bundle("versions", int(fields["number"]), int(fields["epoch"]), hashes), int(fields["update"])
        )


def current_version(broker: Broker) -> Version | None:
    fields = broker.command("HGETALL", broker.keys["version"])
    return Version.from_fields({k.decode(): v.decode() for k, v in fields.items()}) if fields else None


def cached_part(broker: Broker, version: Version, part: str) -> bytes | None:
    """Returns a version's part from the cache, or None if it is not there or is damaged."""
    field = f"{version.number}:{part}"
    data, expected = broker.command("HMGET", broker.keys["cache"], field, f"{field}:crc")
    return data if data is not None and checksum(data) == expected else None


def checksum(data: bytes) -> bytes:
    """Returns the CRC-32C of a cached part.

    Every collector checks every version, and this is ten times as fast as SHA-256.
    """
    return b"%08x" % google_crc32c.value(data)


def cached_acting(broker: Broker) -> dict[int, bytes]:
    """Returns the acting part of each version in the cache, by number."""
    numbers = broker.command("LRANGE", broker.keys["cached"], 0, -1)
    parts = {int(n): broker.command("HGET", broker.keys["cache"], f"{int(n)}:acting") for n in numbers}
    return {number: data for number, data in parts.items() if data}


def announce_best(broker: Broker, number: int) -> None:
    """Tells those who watch the run that the store has a new `best` version."""
    broker.script("flag", "best", number)


def announced_best(broker: Broker) -> bytes | None:
    """Returns the last announcement of `best`. A change means that the store has a new score to read."""
    number: bytes | None = broker.command("HGET", broker.keys["tally"], "best")
    return number
