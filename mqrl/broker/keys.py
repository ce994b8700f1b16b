"""Every Redis key of a run.

A key is `mqrl:{RUN}:AREA:ID:NAME`. The braces are a cluster hash tag. ID is the random id in the run's
record, so two runs that share a name never meet. Collectors write the area `in` and only read `ctl`.

| key | type | holds |
|---|---|---|
| `in:stream` | stream | the log; see below |
| `in:tally` | hash | `produced` steps; `entries` and `bytes` ever pushed; `trimmed` bytes; `promised` steps; `stale` segments; the flags `full`, `stuck`, `revision` and `best` |
| `in:senders` | hash | collector id -> `SEQ:END`, its last sequence number and its steps so far |
| `in:credits` | hash | collector id -> the steps that it may collect |
| `in:expiries` | sorted set | collector id -> when its credit expires |
| `in:turns` | hash | lockstep slot, or share -> the update that its last segment was for; `taken:SHARE` -> `UPDATE:TIME:ID` |
| `in:workers` | hash | worker id -> what it says of itself, as JSON |
| `in:alive` | sorted set | worker id -> when it counts as dead |
| `in:slots` | sorted set | worker id -> its slot |
| `in:collectors` | sorted set | the same, of those that have taken a credit: the rungs of the epsilon ladder |
| `in:hosts` | hash | the supervisors that share the collector count; see `scaling` |
| `ctl:state` | hash | the lease (`holder`, `until`, `epoch`), the `gate`, the staleness rules, the learner's progress and ledger, and what the store's orders come to (`orders`, `paused`, `blocked:NAME`) |
| `ctl:drops` | hash | collector id -> its steps that were dropped |
| `ctl:scale` | hash | the collector count that is wanted; see `scaling` |
| `ctl:version` | hash | the version key: `number`, `epoch`, `update`, `at`, and the hashes `acting` and `rest` |
| `ctl:cache` | hash | `NUMBER:PART` -> the bytes of a recent version; `NUMBER:PART:crc` -> their CRC-32C, in 8 hex digits |
| `ctl:cached` | list | the numbers in the cache, oldest first |
| `ctl:dead` | list | the last 100 quarantined entries, as JSON: reason, sender and first bytes |

A log entry has `sender`, `seq`, `steps`, `end` (the sender's steps up to and including these), `update`
(which made its weights), `size`, `n` and `at` (entries and bytes pushed before it), `seal` (which marks it
as written by the push script), and either `data` or `ref`, the name of an object in the store.

Times are milliseconds on Redis's clock.
"""  # noqa: E501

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
)
CONTROL = ("state", "version", "cache", "cached", "dead", "drops", "scale")


def run_keys(run: str, run_id: str) -> dict[str, str]:
    areas = {**dict.fromkeys(INBOUND, "in"), **dict.fromkeys(CONTROL, "ctl")}
    return {name: f"mqrl:{{{run}}}:{area}:{run_id}:{name}" for name, area in areas.items()}
