"""A run in a few lines, as a command shows it at its start."""

from mqrl.multiagent.mapping import listed
from mqrl.run.record import Record
from mqrl.store.layout import RunStore

SHOWN_POLICIES = 4


def describe(objects: RunStore, record: Record) -> str:
    config, names = record.config, list(record.spec.agents)
    lines = [f"Run {objects.run!r} in {objects.store.url}: {config.algo.name} on {config.env.target}"]
    for entry in list(record.policies.values())[:SHOWN_POLICIES]:
        spec, masked = entry.spec, ", masked" if entry.spec.mask_in else ""
        if entry.agents:
            who = f"the {'frozen ' * entry.frozen}policy {entry.name!r}" if entry.name else "one policy"
            lines.append(f"{who} plays {listed([names[agent] for agent in entry.agents])}")
        lines.append(f"observations {spec.observation!s:.300}, actions {spec.action!s:.300}{masked}")
        lines.append(f"network {entry.net_spec}")
    if len(record.policies) > SHOWN_POLICIES:
        lines.append(f"and {len(record.policies) - SHOWN_POLICIES:,} more policies")
    collector = config.collector
    if config.shares:
        lines.append(f"generations of {config.shares} shares, each played in {collector.envs} environments")
    else:
        size = f"{collector.segment_steps} steps x {collector.envs} environments"
        lines.append(f"segments of {size}, batches of {config.batch_size:,} steps")
    return "\n  ".join(lines)
