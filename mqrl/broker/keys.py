"""Every Redis key of a run. docs/formats.md says what each holds.

A key is `mqrl:{RUN}:AREA:ID:NAME`. The braces are a cluster hash tag. ID is the random id in the run's
record, so two runs that share a name never meet. Collectors write the area `in` and only read `ctl`.
"""

PROTOCOL = 1

INBOUND = (
    "stream",
    "tally",
    "senders",
    "credits",
    "expiries",
    "turns",
    "workers",
    "alive",
    "slots",
    "collectors",
    "hosts",
    "home",
    "members",
)
CONTROL = ("state", "version", "cache", "cached", "dead", "drops", "scale")


def run_keys(run: str, run_id: str) -> dict[str, str]:
    areas = {**dict.fromkeys(INBOUND, "in"), **dict.fromkeys(CONTROL, "ctl")}
    return {name: f"mqrl:{{{run}}}:{area}:{run_id}:{name}" for name, area in areas.items()}
