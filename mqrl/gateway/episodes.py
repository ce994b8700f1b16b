"""The open episodes: who owns each, its memory, and the action whose reward is yet to come.

Lays out steps that came at any pace as segments.

A strip is consecutive steps of one episode under one version. Strips lie end to end in a segment's columns.
One that stops before its episode does is marked truncated, so the learner bootstraps there, and nothing
flows from one strip into the next.

Keeps the steps that clients have completed, each with the version that chose its action.
"""

import bisect
import itertools
import secrets
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.broker.versions import Version
from mqrl.config.sections import GatewaySettings
from mqrl.envs.batch import InfoTotals
from mqrl.gateway.protocol import Observations, Open, Refusal, Report
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema


class Step(NamedTuple):
    obs: bytes  # a record of `Observations`
    state: bytes  # the memory before the step
    discrete: list[int]
    continuous: list[float]
    logp: float
    reward: float
    end: str | None
    next_obs: bytes


Strip = list[Step]
Column = list[Strip]


def lay_out(strips: list[Strip], schema: TrajectorySchema, observations: Observations) -> Iterator[Tensors]:
    """As few segments as will do. `episodes`, `info` and `stream` are blank."""
    length = min(max(*map(len, strips), -(-sum(map(len, strips)) // schema.envs)), schema.max_steps)
    columns = _with_memory(strips, length) if schema.state_size else _end_to_end(strips, length)
    columns += [[]] * (-len(columns) % schema.envs)
    for first in range(0, len(columns), schema.envs):
        yield _segment(columns[first : first + schema.envs], schema, observations)


def _end_to_end(strips: list[Strip], length: int) -> list[Column]:
    columns: list[Column] = []
    room = 0
    for strip in strips:
        while strip:
            if not room:
                columns.append([])
                room = length
            piece, strip = strip[:room], strip[room:]
            columns[-1].append(piece)
            room -= len(piece)
    return columns


def _with_memory(strips: list[Strip], length: int) -> list[Column]:
    """Only a column's first step has its memory stored, so all that may follow is an episode's start."""
    pieces = [strip[at : at + length] for strip in strips for at in range(0, len(strip), length)]
    columns = [[piece] for piece in pieces if any(piece[0].state)]
    gaps = sorted((length - len(column[0]), n) for n, column in enumerate(columns))
    for piece in sorted((piece for piece in pieces if not any(piece[0].state)), key=len, reverse=True):
        if (tightest := bisect.bisect_left(gaps, (len(piece), 0))) == len(gaps):
            gaps.append((length, len(columns)))
            columns.append([])
        room, n = gaps.pop(tightest)
        columns[n].append(piece)
        bisect.insort(gaps, (room - len(piece), n))
    return columns


def _segment(columns: list[Column], schema: TrajectorySchema, observations: Observations) -> Tensors:
    width, length = len(columns), max(sum(map(len, column)) for column in columns)
    grid = [observations.blank] * ((length + 1) * width)
    cells: list[int] = []  # of each step, in the flattened [T, B]
    terminated: list[int] = []
    finals: dict[int, bytes] = {}
    for n, column in enumerate(columns):
        at = n
        for piece in column:
            own = slice(at, at + len(piece) * width, width)
            grid[own] = [step.obs for step in piece]
            cells += range(own.start, own.stop, width)
            at, last = own.stop, piece[-1]
            if at_the_edge := at >= length * width:
                grid[at] = last.next_obs
            if last.end == "terminated":
                terminated.append(at - width)
            elif last.end or not at_the_edge:
                finals[at - width] = last.next_obs

    layout = replace(schema, envs=width).layout(length, len(finals))
    arrays = {name: np.zeros(*layout[name]) for name in layout if not name.startswith(("obs.", "final."))}
    steps = itertools.chain.from_iterable(itertools.chain.from_iterable(columns))
    values = dict(zip(Step._fields, zip(*steps, strict=True), strict=True))
    where = np.divmod(cells, width)
    for name, key in {
        "choice": "discrete",
        "real": "continuous",
        "logp": "logp",
        "reward": "reward",
    }.items():
        if arrays[name].size:
            arrays[name][where] = values[key]
    arrays["valid"][where] = True
    arrays["terminated"].flat[terminated] = arrays["truncated"].flat[list(finals)] = True
    if schema.state_size:
        states = [np.frombuffer(column[0][0].state, np.float32) for column in columns if column]
        arrays["state"][: len(states)] = states

    rows, masks = observations.arrays(grid)
    ends, final_mask = observations.arrays([finals[cell] for cell in sorted(finals)])
    for n, (leaf, final) in enumerate(zip(rows, ends, strict=True)):
        arrays[f"obs.{n}"], arrays[f"final.{n}"] = leaf.reshape(layout[f"obs.{n}"][0]), final
    if masks is not None and final_mask is not None:
        masks = masks.reshape(length + 1, width, -1)
        arrays |= {"mask": masks[:-1], "last_mask": masks[-1], "final_mask": final_mask}
    return arrays


@dataclass(eq=False)
class HeldCredit:
    """The steps of one credit. An action's reward may come long after the next draft has begun."""

    version: Version
    size: int
    deadline: float
    actions: int = 0
    unanswered: int = 0  # actions whose reward has not come
    closed: bool = False
    strips: list[Strip] = field(default_factory=list)

    def admit(self, count: int, now: float) -> bool:
        """Makes room for so many actions, or else closes. A request is never split between versions."""
        if self.closed or (self.actions and (now >= self.deadline or self.actions + count > self.size)):
            self.closed = True
            return False
        self.actions += count
        self.closed = self.actions >= self.size
        return True


class Recorder:
    def __init__(
        self, schema: TrajectorySchema, observations: Observations, info: list[str], stream: int
    ) -> None:
        self.info = InfoTotals(info)
        self.totals: deque[tuple[float, int]] = deque(maxlen=schema.max_steps * schema.envs)  # return, length
        self._schema, self._observations, self._stream = schema, observations, stream
        self._drafts: list[HeldCredit] = []  # those with strips

    @property
    def has_steps(self) -> bool:
        return bool(self._drafts)

    def new_strip(self, draft: HeldCredit) -> Strip:
        if not draft.strips:
            self._drafts.append(draft)
        draft.strips.append([])
        return draft.strips[-1]

    def take(self) -> list[tuple[Version, Tensors]]:
        """Oldest version first. The last segment carries the returns, as the least likely to be dropped."""
        by_number: dict[int, tuple[Version, list[Strip]]] = {}
        for draft in sorted(self._drafts, key=lambda draft: draft.version.number):
            by_number.setdefault(draft.version.number, (draft.version, []))[1].extend(draft.strips)
            draft.strips = []
        self._drafts = []
        segments = [
            (version, arrays)
            for version, strips in by_number.values()
            for arrays in lay_out(strips, self._schema, self._observations)
        ]
        for _, strips in by_number.values():
            for strip in strips:
                strip.clear()  # which tells its episode to begin another
        for _, arrays in segments:
            # The clock stands still, so a replay never takes a column for the sequel of the last segment's.
            arrays["stream"][0] = self._stream
        if segments:
            episodes = np.array(self.totals, np.float64).reshape(-1, 2)
            segments[-1][1].update(episodes=episodes, info=self.info.take())
            self.totals.clear()
        return segments


@dataclass(slots=True, eq=False)
class OpenEpisode:
    id: int
    client: str
    connection: Hashable  # that opened it
    train: bool
    partial: bool
    obs: bytes  # the newest
    state: bytes
    heard_at: float
    acted: bool = False  # on `obs`, so the next reward counts
    draft: HeldCredit | None = None  # that the action belongs to, if it is recorded
    action: tuple[bytes, list[int], list[float], float] = (b"", [], [], 0.0)  # as in a Step
    strip: Strip | None = None
    strip_draft: HeldCredit | None = None
    total: float = 0.0
    length: int = 0


class Episodes:
    def __init__(
        self, settings: GatewaySettings, observations: Observations, recorder: Recorder, blank_state: bytes
    ) -> None:
        self.open: dict[int, OpenEpisode] = {}
        self.owned = Counter[str]()  # by client
        self._opened = Counter[Hashable]()  # by connection, which may speak under any number of names
        self._settings, self._observations, self._recorder = settings, observations, recorder
        self._blank_state = blank_state
        # No gateway takes another's id for its own, and a language with only doubles can hold them.
        self._last_id = secrets.randbits(52)

    def begin(self, entry: Open, client: str, connection: Hashable, now: float) -> OpenEpisode:
        settings = self._settings
        if max(self.owned[client], self._opened[connection]) >= settings.max_client_episodes:
            limit = f"gateway.max_client_episodes = {settings.max_client_episodes}"
            raise Refusal("too_many_episodes", f"This client or connection has {limit} open. Close some.")
        if len(self.open) >= settings.max_episodes:
            limit = f"The gateway has gateway.max_episodes = {settings.max_episodes}"
            raise Refusal("too_many_episodes", f"{limit} open. Try later, or use another gateway.")
        self._last_id += 1
        self.owned[client] += 1
        self._opened[connection] += 1
        episode = OpenEpisode(
            self._last_id, client, connection, entry.train, entry.partial, entry.obs, self._blank_state, now
        )
        self.open[episode.id] = episode
        return episode

    def report(self, entry: Report, client: str, now: float) -> OpenEpisode:
        episode = self.open.get(entry.episode)
        if episode is None or episode.client != client:
            raise unknown_episode(entry.episode)
        if draft := episode.draft:
            if not episode.strip or episode.strip_draft is not draft:
                episode.strip, episode.strip_draft = self._recorder.new_strip(draft), draft
            episode.strip.append(Step(episode.obs, *episode.action, entry.reward, entry.end, entry.obs))
            draft.unanswered -= 1
        else:
            episode.strip = None
        if episode.acted:
            episode.total += entry.reward
            episode.length += 1
            if entry.info is not None and episode.train:
                self._recorder.info.add(entry.info)
        episode.obs, episode.heard_at, episode.acted, episode.draft = entry.obs, now, False, None
        if entry.end:
            self._remove(episode)
            if episode.train and episode.length and not episode.partial:
                self._recorder.totals.append((episode.total, episode.length))
        return episode

    def act(
        self,
        episodes: Sequence[OpenEpisode],
        actor: Actor,
        draft: HeldCredit | None,
        now: float,
        *,
        greedy: bool,
    ) -> list[Any]:
        """One pass of the network. Returns each episode's action, as a client gets it."""
        count, size = len(episodes), len(self._blank_state)
        obs, mask = self._observations.arrays([episode.obs for episode in episodes])
        memory = np.frombuffer(bytearray().join([episode.state for episode in episodes]), np.float32)
        decision = actor.act(obs, mask, memory.reshape(count, size // 4), deterministic=greedy)
        states = decision.state.astype(np.float32, copy=False).tobytes()
        chosen = (decision.discrete.tolist(), decision.continuous.tolist(), decision.logp.tolist())
        for n, (episode, discrete, continuous, logp) in enumerate(zip(episodes, *chosen, strict=True)):
            episode.action = (episode.state, discrete, continuous, logp)
            episode.state = states[n * size : (n + 1) * size]
            episode.acted, episode.draft, episode.heard_at = True, draft, now
        if draft:
            draft.unanswered += count
        space, leaves = actor.net_spec.env.action, [leaf.tolist() for leaf in decision.action]
        return list(map(space.join, zip(*leaves, strict=True))) if "items" in space.tree else leaves[0]

    def cut_silent(self, now: float) -> int:
        """The last action is no step, as it has no reward. The strip before it bootstraps, like any other."""
        silent = [each for each in self.open.values() if now > each.heard_at + self._settings.max_idle_s]
        for episode in silent:
            if episode.draft:
                episode.draft.unanswered -= 1
            self._remove(episode)
        return len(silent)

    def _remove(self, episode: OpenEpisode) -> None:
        del self.open[episode.id]
        _count_down(self.owned, episode.client)
        _count_down(self._opened, episode.connection)


def _count_down(counts: Counter[Any], key: Hashable) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def unknown_episode(number: int) -> Refusal:
    return Refusal(
        "unknown_episode",
        f"This client has no episode {number}: it was closed or cut, or the gateway restarted. Open another.",
    )
