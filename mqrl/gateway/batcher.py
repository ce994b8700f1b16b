"""Takes each request once, holds it until it can be acted on, and answers many in one pass of the network."""

import logging
import math
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import msgpack

from mqrl.acting.actor import Actor
from mqrl.config.settings import Config
from mqrl.gateway.episodes import Episodes, HeldCredit, OpenEpisode, Recorder, unknown_episode
from mqrl.gateway.protocol import (
    HOLD_S,
    PROTOCOL,
    Observations,
    Open,
    Refusal,
    Request,
    busy,
    peek_seq,
    read_entry,
    read_request,
    refused,
)
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema

log = logging.getLogger(__name__)

Route = tuple[Hashable, ...]  # the way back to a client; the first part names its connection

HURRY_S = 0.02  # a request with `wait` false still waits this long, which is the usual gap between credits
ACTIVE_S = 0.02  # a client that has asked within this time is expected to ask again soon
BURST_S = 1.0  # how far ahead of its rate limit a connection may get
PENALTY_S_PER_BYTE = 1e-6  # nonsense is slow to parse, so it uses up more of a connection's rate
SPARE_CLIENTS = 1024  # so many clients with no open episode are remembered
MAX_MESSAGES = 16  # errors in one reply that carry a message; replies are kept, so they must stay small
EXPLORATION_RANKS = 1024

_FINISHED = Refusal("finished", "The run has finished.")


class Actors:
    """The gateway's two actors: `recording` plays the held credit's version, and `latest` the newest one."""

    def __init__(self, recording: Actor, latest: Actor) -> None:
        self.recording = recording
        self.latest_number: int | None = None  # of the version that `latest` plays
        self._latest = latest
        self._unloaded: Tensors | None = None

    @property
    def latest(self) -> Actor:
        """The actor for steps that are not recorded. It is loaded on use, as most gateways only train."""
        if self._unloaded:
            self._latest.load(self._unloaded)
            self._unloaded = None
        return self._latest

    def follow(self, number: int, acting: Tensors) -> None:
        """Makes this version the latest."""
        self.latest_number, self._unloaded = number, acting

    def begin(self, acting: Tensors | None) -> None:
        """Prepares for a new credit. `acting` has its version's weights, or is None if those are loaded."""
        if acting:
            self.recording.load(acting)
        # Batches are of any size, so under a fixed rank a lone client would always get the same epsilon.
        self.recording.begin(int(self.recording.rng.integers(EXPLORATION_RANKS)), EXPLORATION_RANKS)


@dataclass(slots=True)
class _Call:
    """A client's latest request. Its reply is kept, so that a repeat of the request gets the same one."""

    seq: int
    checksum: int
    wait: bool
    route: Route | None  # None while the client is not owed a reply
    asked_at: float
    results: list[dict[str, Any]] = field(default_factory=list)
    acting: list[tuple[OpenEpisode, dict[str, Any]]] = field(default_factory=list)  # each with its result
    training: int = 0  # how many of those episodes train
    reply: bytes | None = None


class RequestBatcher:
    """Holds the clients' requests and episodes. It knows no socket or clock: it is given `send` and `now`."""

    def __init__(
        self, config: Config, schema: TrajectorySchema, actors: Actors, send: Callable[[Any, bytes], None]
    ) -> None:
        self.credit: HeldCredit | None = None
        self.wanted_since = math.inf  # when a client began to wait for a credit
        self.finished = False
        self._settings, self._actors, self._send = config.gateway, actors, send
        self._observations, actor = Observations(schema.spec), actors.recording
        self.recorder = Recorder(schema, self._observations, config.env, int(actor.rng.integers(2**63)))
        self.episodes = Episodes(
            config.gateway, self._observations, self.recorder, actor.blank_state(1).tobytes()
        )
        self._calls: dict[str, _Call] = {}
        self._waiting: dict[str, _Call] = {}  # oldest first
        self._paid_until: dict[Hashable, float] = {}  # by connection: the time that its requests have used
        self._active = 0  # the number of active clients at the last sweep
        self._pack = msgpack.Packer().pack
        spaces = {"observation": schema.spec.observation.tree, "action": schema.spec.action.tree}
        self._description = {
            **spaces,
            "masked": bool(schema.spec.mask_in),
            "limits": config.gateway.model_dump(),
        }

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def expects_more(self) -> bool:
        """Whether few clients wait, compared with how many are active."""
        return 0 < len(self._waiting) < self._active // 2

    @property
    def has_clients(self) -> bool:
        return bool(self._calls)

    def accept(self, route: Route, message: bytes, now: float) -> None:
        """Takes one message. It is refused or answered at once, or else held for `answer`."""
        try:
            self._meter(route[0], len(message), now)
            try:
                request = read_request(message, self._settings.max_client_episodes)
            except Refusal:
                self._penalise(route[0], len(message))
                raise
            self._take(route, request, message, now)
        except Refusal as refusal:
            self._refuse(route, peek_seq(message), refusal)

    def answer(self, now: float, reason: Callable[[], str]) -> None:
        """Acts for every held request that need not wait. `reason` tells the others what they wait for."""
        recorded: list[_Call] = []
        others: list[_Call] = []
        for client, call in list(self._waiting.items()):
            if call.training and self.credit and self.credit.admit(call.training, now):
                recorded.append(self._waiting.pop(client))
                continue
            if call.training:
                self.wanted_since = min(self.wanted_since, now)
            gives_up = not call.wait and now >= self.wanted_since + HURRY_S
            if self._actors.latest_number is not None and (gives_up or not call.training):
                others.append(self._waiting.pop(client))
            elif call.route and now >= call.asked_at + HOLD_S:
                self._refuse(call.route, call.seq, busy(reason()))
                call.route = None
        if recorded or others:
            self._act(recorded, others, now)

    def begin(self, credit: HeldCredit) -> None:
        """Records the next training steps under this credit."""
        self.credit, self.wanted_since = credit, math.inf

    def sweep(self, now: float) -> None:
        """Forgets the episodes, clients and connections that have fallen silent."""
        for call in self._waiting.values():
            for episode, _ in call.acting:
                episode.heard_at = now if call.route else call.asked_at + HOLD_S
        if cut := self.episodes.cut_silent(now):
            log.info("Cut %d episodes that were silent for gateway.max_idle_s.", cut)
        self._active = sum(call.asked_at > now - ACTIVE_S for call in self._calls.values())
        self._forget_idle(now - self._settings.max_idle_s)
        self._paid_until = {key: until for key, until in self._paid_until.items() if until > now}

    def finish(self) -> None:
        """Tells all who wait, and all who ask from now on, that the run has finished."""
        self.finished = True
        for call in self._waiting.values():
            if call.route:
                self._refuse(call.route, call.seq, _FINISHED)
        self._waiting.clear()

    def _meter(self, connection: Hashable, size: int, now: float) -> None:
        """Counts a message against its connection's rate. Raises Refusal if it is too fast or too large."""
        settings = self._settings
        until = max(self._paid_until.get(connection, now), now) + 1 / settings.max_requests_per_s
        if until > now + BURST_S:
            limit = f"gateway.max_requests_per_s = {settings.max_requests_per_s:g}"
            raise Refusal("too_fast", f"This connection is over {limit}. Pause, and send the request again.")
        self._paid_until[connection] = until
        if size > settings.max_request_mb * 1e6:
            limit = f"gateway.max_request_mb = {settings.max_request_mb:g}"
            raise Refusal("too_large", f"The request is over {limit}. Send fewer entries at once.")

    def _penalise(self, connection: Hashable, size: int) -> None:
        self._paid_until[connection] += size * PENALTY_S_PER_BYTE

    def _take(self, route: Route, request: Request, message: bytes, now: float) -> None:
        """Applies a new request. A repeated one gets the reply to the first, now or when there is one."""
        client, seq = request.client, request.seq
        if self.finished:
            self._refuse(route, seq, _FINISHED)
            return
        if not request.envs:
            self._send(route, self._pack({"v": PROTOCOL, "seq": seq, "envs": [], **self._description}))
            return
        checksum, last = zlib.crc32(message), self._calls.get(client)
        if last and seq <= last.seq:
            if (seq, checksum) != (last.seq, last.checksum):
                fix = "Count on from there, or take a new client name."
                self._refuse(route, seq, Refusal("bad_seq", f"This client has used seq {last.seq}. {fix}"))
            elif last.reply:
                self._send(route, last.reply)
            elif last.route is None:
                last.route, last.asked_at = route, now
            else:
                last.route = route
            return
        if not last and len(self._calls) >= self._settings.max_episodes + SPARE_CLIENTS:
            self._forget_idle(math.inf)
        call = self._calls[client] = _Call(seq, checksum, request.wait, route, now)
        self._waiting.pop(client, None)
        if self._apply(request, call, route[0], now):
            self._penalise(route[0], len(message))
        if call.acting:
            self._waiting[client] = call
        else:
            self._reply(call)

    def _apply(self, request: Request, call: _Call, connection: Hashable, now: float) -> bool:
        """Opens, steps and closes the request's episodes. Returns whether any entry could not be read.

        Rewards are taken at once, even if the actions must wait, since the held credit waits for them.
        """
        seen, errors, unread = set(), 0, len(request.envs)
        for fields in request.envs:
            try:
                entry = read_entry(fields, self._observations)
                unread -= 1
                if isinstance(entry, Open):
                    episode = self.episodes.begin(entry, request.client, connection, now)
                elif entry.episode in seen:
                    raise Refusal("bad_request", f"The request names episode {entry.episode} twice.")
                else:
                    episode = self.episodes.report(entry, request.client, now)
            except Refusal as refusal:
                errors += 1
                call.results.append(_error(refusal) if errors <= MAX_MESSAGES else {"error": refusal.code})
                continue
            seen.add(episode.id)
            call.results.append({"episode": episode.id})
            if episode.id in self.episodes.open:
                call.acting.append((episode, call.results[-1]))
                call.training += episode.train
        return bool(unread)

    def _act(self, recorded: list[_Call], others: list[_Call], now: float) -> None:
        """Chooses the actions of these calls and replies. Only the steps of `recorded` are trained on."""
        groups: dict[tuple[HeldCredit | None, bool], list[tuple[OpenEpisode, dict[str, Any]]]] = {}
        for calls, credit in ((recorded, self.credit), (others, None)):
            for call in calls:
                for episode, result in call.acting:
                    if episode.id not in self.episodes.open:  # cut while it waited
                        result.update(_error(unknown_episode(result.pop("episode"))))
                    else:
                        key = (credit, True) if episode.train else (None, False)
                        groups.setdefault(key, []).append((episode, result))
        for (credit, train), members in groups.items():
            actor = self._actors.recording if credit else self._actors.latest
            version = credit.version.number if credit else self._actors.latest_number
            actions = self.episodes.act([each for each, _ in members], actor, credit, now, greedy=not train)
            for (_, result), action in zip(members, actions, strict=True):
                result["action"], result["version"], result["recorded"] = action, version, bool(credit)
        for call in (*recorded, *others):
            self._reply(call)

    def _reply(self, call: _Call) -> None:
        call.reply = self._pack({"v": PROTOCOL, "seq": call.seq, "envs": call.results})
        call.results, call.acting = [], []
        if call.route:
            self._send(call.route, call.reply)

    def _refuse(self, route: Route, seq: int | None, refusal: Refusal) -> None:
        self._send(route, self._pack(refused(seq, refusal)))

    def _forget_idle(self, before: float) -> None:
        owned = self.episodes.owned
        for client in [c for c, call in self._calls.items() if c not in owned and call.asked_at < before]:
            del self._calls[client]
            self._waiting.pop(client, None)


def _error(refusal: Refusal) -> dict[str, Any]:
    return {"error": refusal.code, "message": refusal.message}
