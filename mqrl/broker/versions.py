"""Reading the version key and the cache of recent versions."""

from collections.abc import Mapping
from dataclasses import dataclass

from mqrl.broker.connection import Broker
from mqrl.store.layout import PARTS, Bundle


@dataclass(frozen=True)
class Version:
    """What the version key says."""

    bundle: Bundle
    update: int  # how many updates made these weights

    @property
    def number(self) -> int:
        return self.bundle.number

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
    data: bytes | None = broker.command("HGET", broker.keys["cache"], f"{version.number}:{part}")
    return data


def cached_acting(broker: Broker) -> dict[int, bytes]:
    """The acting part of each version in the cache."""
    numbers = broker.command("LRANGE", broker.keys["cached"], 0, -1)
    parts = {int(n): broker.command("HGET", broker.keys["cache"], f"{int(n)}:acting") for n in numbers}
    return {number: data for number, data in parts.items() if data}


def announce_best(broker: Broker, number: int) -> None:
    broker.script("flag", "best", number)


def announced_best(broker: Broker) -> bytes | None:
    """A hint that the store is worth a look. The store has the score."""
    number: bytes | None = broker.command("HGET", broker.keys["tally"], "best")
    return number
