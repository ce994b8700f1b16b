"""Reads a local Minari data set as steps, and writes an archive as one. Nothing is ever downloaded."""

import contextlib
import functools
import shutil
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mqrl.acting.actions import leaf_actions, to_env
from mqrl.config.objects import names_in, with_objects
from mqrl.errors import BadInput, MqrlError, nearest
from mqrl.run.demos.episodes import Episode, episodes_of
from mqrl.run.demos.steps import Steps, block_steps
from mqrl.run.record import Record
from mqrl.wire.spaces import MASK_KEY, EnvSpec, Leaf, Space, Tree
from mqrl.wire.tensors import Tensors

PARTIAL = "partial"  # in an episode's metadata: it may lack its start or its end, and so has no return


def read_minari(name: str, spec: EnvSpec) -> Iterator[Steps]:
    """Yields the steps of one episode after another."""
    minari, size = _library(), block_steps(spec)
    with _explained(f"Cannot read the Minari data set {name!r}"):
        if not (path := minari.storage.get_dataset_path(name)).joinpath("data").is_dir():
            raise BadInput(
                f"There is no Minari data set {name!r} at {path}. "
                f"{nearest(name, minari.list_local_datasets())} "
                "A published one must be fetched first, with `minari download`."
            )
        data = minari.load_dataset(name)
        notes = data.storage.get_episode_metadata(data.episode_indices)
        for number, (episode, noted) in enumerate(zip(data.iterate_episodes(), notes, strict=True)):
            if not (count := len(episode.rewards)):
                continue
            where = f"Episode {number} of minari:{name}"
            obs = [
                _part(leaf, episode.observations, count, where, "observations")
                for leaf in spec.observation.leaves
            ]
            action = [_part(leaf, episode.actions, count, where, "actions") for leaf in spec.action.leaves]
            holder = episode.observations if spec.mask_in == "observation" else episode.infos or {}
            mask = holder.get(spec.mask_name, holder.get(MASK_KEY)) if spec.mask_in else None
            is_last = np.arange(count) == count - 1
            terminated = is_last & bool(np.ravel(episode.terminations)[-1])
            whole = terminated | (is_last & bool(np.ravel(episode.truncations)[-1]))
            whole &= not noted.get(PARTIAL)
            for first in range(0, count, size):
                rows = slice(first, min(first + size, count))
                yield Steps(
                    [own[rows] for own in obs],
                    [own[rows] for own in action],
                    None if mask is None else np.asarray(mask)[rows],
                    np.asarray(episode.rewards)[rows],
                    terminated[rows],
                    (is_last & ~terminated)[rows],
                    whole[rows],
                    functools.partial(_place, number, first),
                )


def write_minari(name: str, record: Record, run: str, segments: Iterable[Tensors]) -> dict[str, Any]:
    """Writes a run's archived segments as a new data set. Returns its folder, episodes and steps."""
    minari, spec = _library(), record.spec
    if spec.agents or not record.algorithm.sends_trajectories:
        raise BadInput(f"A Minari data set has the steps of one agent, and the archive of {run!r} has not.")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (ValueError, TypeError):
        raise BadInput(f"{name[:80]!r} is no Minari id. Write NAME-v0, or GROUP/NAME-v0.") from None
    observation = _gym_space(spec.observation)
    if spec.mask_in == "observation":
        observation[spec.mask_name] = spaces.MultiBinary(spec.logits)
    notes: list[dict[str, bool]] = []

    def buffers() -> Iterator[Any]:
        for episode in episodes_of(segments):
            # A gateway cuts its episodes into pieces, and marks each as truncated.
            notes.append({PARTIAL: not episode.is_whole or record.config.external})
            yield minari.data_collector.EpisodeBuffer(**_fields(episode, record))

    with _explained(f"Cannot write the Minari data set {name!r}"), warnings.catch_warnings():
        if (path := minari.storage.get_dataset_path(name)).exists():
            raise BadInput(f"There is a Minari data set at {path} already. Give another name or version.")
        warnings.simplefilter("ignore", UserWarning)  # of an author, and of other fields that are left empty
        try:
            written = minari.create_dataset_from_buffers(
                name,
                buffers(),
                env=_registered(record),
                observation_space=observation,
                action_space=_gym_space(spec.action),
                algorithm_name=record.algo_name,
                description=f"The archive of the mqrl run {run!r}.",
                jpeg_encoding=False,
            )
            written.storage.update_episode_metadata(notes)
        except BaseException:
            shutil.rmtree(path, ignore_errors=True)
            raise
    return {"file": str(path), "episodes": int(written.total_episodes), "steps": int(written.total_steps)}


def _library() -> ModuleType:
    try:
        import minari
    except ModuleNotFoundError:
        raise BadInput(
            "A Minari data set needs mqrl's extra `minari`, which is not installed here. "
            "From the mqrl checkout: pip install '.[minari]'."
        ) from None
    return minari


@contextlib.contextmanager
def _explained(headline: str) -> Iterator[None]:
    """Turns whatever Minari and its storage raise for a damaged or unusable folder into one line."""
    try:
        yield
    except MqrlError:
        raise
    except Exception as error:
        raise BadInput(f"{headline}: {type(error).__name__}: {error!s:.500}") from None


def _place(episode: int, first: int, row: int) -> str:
    return f"episode {episode}, step {first + row}"


def _part(leaf: Leaf, nested: Any, steps: int, where: str, kind: str) -> np.ndarray:
    """Returns one leaf of an episode's observations or actions, with a row for each step or more."""
    try:
        if isinstance(part := leaf.pick(nested), dict | tuple) or len(part) < steps:
            raise LookupError
    except (LookupError, TypeError):
        label = leaf.label().replace("observation", kind, 1)
        raise BadInput(f"{where} has no array {label} with a row for each step, from step 0 on.") from None
    return np.asarray(part)


def _fields(episode: Episode, record: Record) -> dict[str, Any]:
    """Returns an episode as Minari takes it, with the environment's own observations and actions."""
    spec, is_last = record.spec, np.arange(len(episode.reward)) == len(episode.reward) - 1
    obs = spec.observation.join(
        [a.astype(leaf.dtype) for a, leaf in zip(episode.obs, spec.observation.leaves, strict=True)]
    )
    infos: dict[str, np.ndarray] = {}
    if episode.mask is not None:
        holder, key = (obs, spec.mask_name) if spec.mask_in == "observation" else (infos, MASK_KEY)
        holder[key] = episode.mask.astype(np.int8)
    actions = to_env(leaf_actions(spec, record.net_spec.bounds), episode.discrete, episode.continuous)
    return {
        "observations": obs,
        "actions": spec.action.join(actions),
        "rewards": episode.reward.astype(np.float64),
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        "infos": infos,
    }


def _registered(record: Record) -> gym.Env | None:
    """Returns the environment if it is one of Gymnasium's own, unwrapped, which a reader can then recover."""
    env = record.config.env
    is_own = env.target in gym.registry and str(gym.spec(env.target).entry_point).startswith(
        "gymnasium.envs."
    )
    if not is_own or env.wrappers or any(names_in(env.kwargs)):
        return None
    (made := gym.make(env.target, **with_objects(env.kwargs))).close()
    return made


def _gym_space(space: Space) -> Any:
    leaves = iter(space.leaves)

    def build(tree: Tree) -> spaces.Space:
        if tree["kind"] == "dict":
            return spaces.Dict({key: build(item) for key, item in tree["items"]})
        if tree["kind"] == "tuple":
            return spaces.Tuple([build(item) for _, item in tree["items"]])
        leaf = next(leaves)
        low, high = (bound.reshape(leaf.shape) for bound in (leaf.low, leaf.high))
        if leaf.kind == "discrete":
            return spaces.Discrete(int(leaf.counts[0]), start=int(low))
        if leaf.kind == "multi_discrete":
            return spaces.MultiDiscrete(leaf.counts.reshape(leaf.shape), start=low.astype(np.int64))
        if leaf.kind == "multi_binary":
            return spaces.MultiBinary(leaf.shape if len(leaf.shape) > 1 else leaf.size)
        if leaf.dtype.kind in "iu":  # the largest int64 is kept as a float, which is one more
            high = np.minimum(high, np.nextafter(2.0**63, 0))
        return spaces.Box(low.astype(leaf.dtype), high.astype(leaf.dtype), leaf.shape, leaf.dtype.type)

    return build(space.tree)
