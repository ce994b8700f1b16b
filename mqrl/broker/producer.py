"""A collector's side of the log: take a credit, then push."""

from dataclasses import dataclass

from mqrl.broker.connection import PROTOCOL, OutOfMemory, as_dict
from mqrl.broker.registry import Member, Replaced
from mqrl.broker.versions import Version
from mqrl.errors import BadInput, MqrlError


@dataclass(frozen=True)
class Credit:
    version: Version
    fresh_s: float | None  # how much longer the version may be used
    stale: bool  # it is past a limit, and the run says to continue
    rank: int  # of this collector, by slot; or of the share that it is to play
    fleet: int  # collectors alive; or shares


class Producer:
    def __init__(self, member: Member, revision: int) -> None:
        self.last_lag = 0  # that the last segment will have when consumed
        self.pause_s = 0.0  # the least to wait after a refusal, which grows with the fleet
        self._member = member
        self._broker = member.broker
        self._revision = revision

    @property
    def next_seq(self) -> int:
        return self._member.accepted[0] + 1

    def claim(self, steps: int, ttl_s: float, held: int = -1, uses: int = 0) -> Credit | str:
        """A credit for `steps`, or the reason why not. The collector has made `uses` segments with `held`.

        The reasons: no_learner, no_credit, no_share, stale, full, turn, spare, vacancy, paused, blocked,
        revised and finished.
        """
        member, ttl_ms = self._member, int(ttl_s * 1000)
        verdict, *details = self._broker.script(
            "claim",
            member.worker,
            member.slot,
            steps,
            ttl_ms,
            held,
            uses,
            self._revision,
            PROTOCOL,
            member.host,
        )
        if verdict == b"protocol":
            raise BadInput(
                f"The run's learner speaks protocol {details[0].decode()}, and this collector speaks "
                f"{PROTOCOL}. Install the same mqrl on both."
            )
        if verdict not in (b"go", b"go_stale"):
            return self._refused(verdict, *details)
        fresh_ms, version = int(details[0]), Version.from_fields(as_dict(details[1]))
        return Credit(
            version, fresh_ms / 1000 if fresh_ms >= 0 else None, verdict == b"go_stale", *details[2:]
        )

    def push(
        self, payload: bytes, steps: int, update: int, ref: str | None = None, turn: int | None = None
    ) -> str:
        """Replies accepted, full, blocked, no_learner or finished. Until accepted, push the same again.

        `turn` is the share that was played, where that and not the slot says which segment this is.
        """
        member = self._member
        seq, end = self.next_seq, member.accepted[1] + steps
        body = ("ref", ref) if ref else ("data", memoryview(payload))
        try:
            reply = self._broker.script(
                "push",
                member.worker,
                seq,
                steps,
                end,
                update,
                len(payload),
                member.slot if turn is None else turn,
                member.heard_ms,
                *body,
                member.host,
            )
        except OutOfMemory:
            self._broker.script("flag", "full", 1)
            raise
        if isinstance(reply, int):
            member.accepted, self.last_lag = (seq, end), reply - update
            return "accepted"
        verdict = self._refused(*reply)
        if verdict == "full":
            self._broker.script("flag", "full", 1)
        elif verdict == "forgotten":
            raise Replaced("it was out of touch, and the run has closed its account")
        elif verdict == "too_large":
            raise MqrlError(f"A segment of {len(payload) / 1e6:.1f} MB is over queue.max_mb. Raise that.")
        return verdict

    def cannot_fetch(self, version: Version) -> None:
        """Asks a starved learner for a new version."""
        self._broker.script("flag", "stuck", version.number)

    def _refused(self, verdict: bytes, pause_ms: int = 0) -> str:
        self.pause_s = pause_ms / 1000
        return verdict.decode()
