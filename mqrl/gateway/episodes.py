"""The episodes that clients have open, and the recorder that turns their completed steps into segments."""

import secrets
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.acting.trajectories import Fragment, Transition, pack_fragments
from mqrl.broker.versions import Version
from mqrl.config.sections import EnvSettings, GatewaySettings
from mqrl.envs.batch import InfoTotals
from mqrl.envs.metrics import Numbers, Tally, add_step
from mqrl.gateway.protocol import Observations, Open, Refusal, Report
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema


@dataclass(eq=False)
class HeldCredit:
    """A credit that the gateway has taken, and the steps played under it.

    The reward of one of its actions may come long after the next credit has been taken.
    """

    version: Version
    size: int  # the most actions that it admits
    deadline: float
    actions: int = 0
    unanswered: int = 0  # actions whose reward has not come
    closed: bool = False
    fragments: list[Fragment[bytes]] = field(default_factory=list)

    def admit(self, count: int, now: float) -> bool:
        """Admits all of a request's `count` actions, or else closes, so no request spans two versions."""
        if self.closed or (self.actions and (now >= self.deadline or self.actions + count > self.size)):
            self.closed = True
            return False
        self.actions += count
        self.closed = self.actions >= self.size
        return True


class Recorder:
    """Keeps the steps that clients have completed, each with the version that chose its action."""

    def __init__(
        self, schema: TrajectorySchema, observations: Observations, settings: EnvSettings, stream: int
    ) -> None:
        self.info = InfoTotals(settings)
        # Each finished episode's return, length and metrics.
        self.totals: deque[tuple[float, int, Numbers]] = deque(maxlen=schema.max_steps * schema.envs)
        self._schema, self._observations, self._stream = schema, observations, stream
        self._credits: list[HeldCredit] = []  # those with fragments

    @property
    def has_steps(self) -> bool:
        return bool(self._credits)

    def new_fragment(self, credit: HeldCredit) -> Fragment[bytes]:
        """Returns an empty fragment, for consecutive steps of one episode under this credit."""
        if not credit.fragments:
            self._credits.append(credit)
        credit.fragments.append([])
        return credit.fragments[-1]

    def take(self) -> list[tuple[Version, Tensors]]:
        """Returns all completed steps as segments, the oldest version first.

        The last segment carries the episodes' returns, since it is the least likely to be dropped.
        """
        by_number: dict[int, tuple[Version, list[Fragment[bytes]]]] = {}
        for credit in sorted(self._credits, key=lambda credit: credit.version.number):
            by_number.setdefault(credit.version.number, (credit.version, []))[1].extend(credit.fragments)
            credit.fragments = []
        self._credits = []
        segments = [
            (version, arrays)
            for version, fragments in by_number.values()
            for arrays in pack_fragments(fragments, self._schema, self._observations.arrays)
        ]
        for _, fragments in by_number.values():
            for fragment in fragments:
                fragment.clear()  # which tells its episode to begin another
        for _, arrays in segments:
            # The step count stays 0, so a replay never takes a column to continue the last segment's.
            arrays["stream"][0] = self._stream
        if segments:
            episodes = np.array([own[:2] for own in self.totals], np.float64).reshape(-1, 2)
            metrics = self.info.metrics.encode(own[2] for own in self.totals)
            segments[-1][1].update(metrics, episodes=episodes, info=self.info.take())
            self.totals.clear()
        return segments


@dataclass(slots=True, eq=False)
class OpenEpisode:
    """An episode that a client has opened and not yet closed."""

    id: int
    client: str
    connection: Hashable  # the one that opened it
    train: bool
    partial: bool  # it was opened part way through, so its return is not counted
    obs: bytes  # the newest, as a record of `Observations`
    state: bytes  # the recurrent state
    heard_at: float
    acted: bool = False  # it has been given an action for `obs`, so the next reward counts
    pending: tuple[HeldCredit, Transition[bytes]] | None = None  # a recorded action that awaits its reward
    fragment: Fragment[bytes] | None = None  # its latest steps, all under `fragment_credit`
    fragment_credit: HeldCredit | None = None
    total: float = 0.0
    length: int = 0
    tally: Tally = field(default_factory=dict)  # towards its metrics


class Episodes:
    """The open episodes: who owns each, its recurrent state, and the action whose reward is yet to come."""

    def __init__(
        self, settings: GatewaySettings, observations: Observations, recorder: Recorder, blank_state: bytes
    ) -> None:
        self.open: dict[int, OpenEpisode] = {}
        self.owned = Counter[str]()  # by client
        self._by_connection = Counter[Hashable]()  # since one connection may use many client names
        self._settings, self._observations, self._recorder = settings, observations, recorder
        self._blank_state = blank_state
        # Random, so that no gateway takes another's ids for its own, and small enough for a double.
        self._last_id = secrets.randbits(52)

    def begin(self, entry: Open, client: str, connection: Hashable, now: float) -> OpenEpisode:
        """Opens an episode. Raises Refusal if the client or the gateway has too many."""
        settings = self._settings
        if max(self.owned[client], self._by_connection[connection]) >= settings.max_client_episodes:
            limit = f"gateway.max_client_episodes = {settings.max_client_episodes}"
            raise Refusal("too_many_episodes", f"This client or connection has {limit} open. Close some.")
        if len(self.open) >= settings.max_episodes:
            limit = f"The gateway has gateway.max_episodes = {settings.max_episodes}"
            raise Refusal("too_many_episodes", f"{limit} open. Try later, or use another gateway.")
        self._last_id += 1
        self.owned[client] += 1
        self._by_connection[connection] += 1
        episode = OpenEpisode(
            self._last_id, client, connection, entry.train, entry.partial, entry.obs, self._blank_state, now
        )
        self.open[episode.id] = episode
        return episode

    def report(self, entry: Report, client: str, now: float) -> OpenEpisode:
        """Takes the outcome of an episode's last action, and completes that step. Raises Refusal."""
        episode = self.open.get(entry.episode)
        if episode is None or episode.client != client:
            raise unknown_episode(entry.episode)
        if episode.pending:
            credit, step = episode.pending
            step.reward, step.next_obs = entry.reward, entry.obs
            if entry.end:
                step.terminated, step.truncated = entry.end == "terminated", entry.end == "truncated"
            if not episode.fragment or episode.fragment_credit is not credit:
                episode.fragment, episode.fragment_credit = self._recorder.new_fragment(credit), credit
            episode.fragment.append(step)
            credit.unanswered -= 1
        else:
            episode.fragment = None
        if episode.acted:
            episode.total += entry.reward
            episode.length += 1
            if entry.info is not None and episode.train:
                add_step(episode.tally, self._recorder.info.add(entry.info))
        episode.obs, episode.heard_at, episode.acted, episode.pending = entry.obs, now, False, None
        if entry.end:
            self._remove(episode)
            if episode.train and episode.length and not episode.partial:
                metrics = self._recorder.info.metrics.of(episode.tally)
                self._recorder.totals.append((episode.total, episode.length, metrics))
        return episode

    def act(
        self,
        episodes: Sequence[OpenEpisode],
        actor: Actor,
        credit: HeldCredit | None,
        now: float,
        *,
        greedy: bool,
    ) -> list[Any]:
        """Returns each episode's action as a client gets it, from one pass of the network.

        With a `credit`, the steps are recorded under it.
        """
        count, size = len(episodes), len(self._blank_state)
        obs, mask = self._observations.arrays([episode.obs for episode in episodes])
        memory = np.frombuffer(bytearray().join([episode.state for episode in episodes]), np.float32)
        decision = actor.act(
            [leaf.copy() for leaf in obs], mask, memory.reshape(count, size // 4), deterministic=greedy
        )
        states = decision.state.astype(np.float32, copy=False).tobytes()
        chosen = (decision.discrete.tolist(), decision.continuous.tolist(), decision.logp.tolist())
        for n, (episode, discrete, continuous, logp) in enumerate(zip(episodes, *chosen, strict=True)):
            if credit:
                episode.pending = credit, Transition(episode.obs, episode.state, discrete, continuous, logp)
            episode.state = states[n * size : (n + 1) * size]
            episode.acted, episode.heard_at = True, now
        if credit:
            credit.unanswered += count
        space, leaves = actor.net_spec.env.action, [leaf.tolist() for leaf in decision.action]
        return list(map(space.join, zip(*leaves, strict=True))) if "items" in space.tree else leaves[0]

    def cut_silent(self, now: float) -> int:
        """Closes the episodes that have been silent for too long, and returns how many there were.

        An episode's last action is no step, since it has no reward. The learner bootstraps from the steps
        before it.
        """
        silent = [each for each in self.open.values() if now > each.heard_at + self._settings.max_idle_s]
        for episode in silent:
            if episode.pending:
                episode.pending[0].unanswered -= 1
            self._remove(episode)
        return len(silent)

    def _remove(self, episode: OpenEpisode) -> None:
        del self.open[episode.id]
        _count_down(self.owned, episode.client)
        _count_down(self._by_connection, episode.connection)


def _count_down(counts: Counter[Any], key: Hashable) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def unknown_episode(number: int) -> Refusal:
    return Refusal(
        "unknown_episode",
        f"This client has no episode {number}: it was closed or cut, or the gateway restarted. Open another.",
    )
