"""The open episodes: who owns each, its memory, and the action whose reward is yet to come."""

import secrets
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mqrl.acting.actor import Actor
from mqrl.config.sections import GatewaySettings
from mqrl.gateway.observations import Observations
from mqrl.gateway.protocol import Open, Report
from mqrl.gateway.recorder import Draft, Recorder
from mqrl.gateway.refusal import Refusal
from mqrl.gateway.strips import Step, Strip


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
    draft: Draft | None = None  # that the action belongs to, if it is recorded
    action: tuple[bytes, list[int], list[float], float] = (b"", [], [], 0.0)  # as in a Step
    strip: Strip | None = None
    strip_draft: Draft | None = None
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
        self, episodes: Sequence[OpenEpisode], actor: Actor, draft: Draft | None, now: float, *, greedy: bool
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
