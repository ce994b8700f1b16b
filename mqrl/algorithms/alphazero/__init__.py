"""`alphazero`: collectors play games by tree `search` (`self_play`), and `trainer` learns from them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from mqrl.acting.network_spec import NetworkSpec
from mqrl.acting.rollout import Sampler
from mqrl.algorithms.interface import Algorithm, Run, ValueFunction, log_range
from mqrl.config.algo import RateSettings, ReplaySettings, redefault
from mqrl.config.schedule import Schedule
from mqrl.envs.batch import EnvBatch
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyMapping
from mqrl.wire.multiagent import Bounds, TableSchema
from mqrl.wire.schema import BOOL, F32, I64, Schema, size_of
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

if TYPE_CHECKING:
    import torch

    from mqrl.multiagent.matches import VersionPlayer
    from mqrl.nets.network import ActingNetwork
    from mqrl.training.interface import Trainable


class AlphaZeroSettings(RateSettings):
    """A step is a move. A game is judged by its result alone, so `gamma` and `clip_rewards` do not apply."""

    defaults: ClassVar[dict[str, Any]] = {
        "staleness": ReplaySettings.defaults["staleness"],
        "collector": {"envs": 128, "segment_steps": 2},
        "network": {"activation": "relu", "hidden": [128, 128]},
        "eval": {"episodes": 20, "every_s": 2.0},
        "selfplay": {"enabled": True, "max_games": 128},
    }

    name: str = redefault(RateSettings, "name", "alphazero")
    gamma: float = redefault(RateSettings, "gamma", 1.0)
    lr: Schedule = redefault(RateSettings, "lr", Schedule(start=2e-3))
    batch_steps: int = redefault(RateSettings, "batch_steps", 256)
    replay_steps: int = redefault(RateSettings, "replay_steps", 100_000)
    warmup_steps: int = redefault(RateSettings, "warmup_steps", 0)
    samples_per_step: float = redefault(RateSettings, "samples_per_step", 4.0)
    simulations: int = Field(64, ge=1, le=100_000, description="Simulations a move.")
    exploration: float = Field(1.5, gt=0, description="The weight of the prior and of doubt in PUCT.")
    noise_share: float = Field(0.25, ge=0, le=1, description="The share of Dirichlet noise at the root.")
    noise_alpha: float = Field(1.0, ge=0.01, description="Its concentration: about 10 over the legal moves.")
    move_temperature: float = Field(1.0, ge=0, description="Opening moves are drawn by visits at this heat.")
    opening_moves: int = Field(10, ge=0, description="After so many moves, the most visited is played.")
    value_weight: float = Field(1.0, ge=0, description="The weight of the value loss.")
    searched_share: float = Field(
        0.5, ge=0, le=1, description="The search's value has this share of the target; the outcome the rest."
    )
    weight_decay: float = Field(0.01, ge=0, description="Weights shrink by this times `lr` a step.")
    mirror: bool = Field(False, description="Learn mirror images too, in a game whose moves are its columns.")
    played_by: Literal["champion", "latest"] = Field("champion", description="Whose games are learned from.")
    min_games: int = Field(100, ge=0, description="Games of a new champion that the learner waits for.")
    earlier_games: Literal["keep", "drop"] = Field("keep", description="The games of earlier champions.")
    restart_from_champion: bool = Field(False, description="The learner takes each new champion's weights.")

    @model_validator(mode="after")
    def _plays_for_the_result(self) -> Self:
        if self.gamma != 1 or self.clip_rewards:
            raise ValueError("algo.gamma and algo.clip_rewards do not apply to alphazero; remove them")
        return self


class AlphaZero(Algorithm):
    Settings = AlphaZeroSettings
    live_settings = ("max_grad_norm", "samples_per_step", "value_weight", "searched_share", "weight_decay")
    takes_demonstrations = False
    family = "alphazero"
    search_space: ClassVar[dict[str, dict[str, Any]]] = {
        "algo.lr": log_range(3e-4, 1e-2),
        "algo.exploration": log_range(0.7, 4.0),
        "algo.samples_per_step": {"choices": [2.0, 4.0, 8.0]},
    }
    fixed_settings = ("optimizer", "offline")
    sends_trajectories = False
    samples = False

    def check_config(self) -> None:
        super().check_config()
        if not self.config.selfplay.enabled or self.config.policies or self.config.env.info:
            raise BadInput(
                "With alphazero, one policy plays itself; remove selfplay.enabled, policies and env.info."
            )

    def check_environment(self, spec: EnvSpec) -> None:
        needs = "alphazero needs one of OpenSpiel's games for two players, with perfect information"
        if not spec.game:
            target = self.config.env.target
            raise BadInput(f"{needs}, such as OpenSpiel/connect_four, and {target} is none. Use --algo ppo.")
        if fault := spec.game["unsearchable"]:
            raise BadInput(f"{needs}, and {spec.game['name']} {fault}. Use --algo ppo.")

    def check_spaces(self, spec: EnvSpec) -> None:
        board = spec.observation.leaves[0].shape
        if self.settings.mirror and (len(board) != 3 or board[-1] != spec.logits):
            raise BadInput("algo.mirror needs a board whose columns are the moves, as in Connect Four.")

    def outputs(self, spec: EnvSpec) -> int:
        """Its head has a logit for each move, and then the mover's value before its tanh."""
        return spec.logits + 1

    def network_spec(self, spec: EnvSpec) -> NetworkSpec:
        found = super().network_spec(spec)
        towers = tuple(replace(image, encoder="tower") for image in found.images)
        return replace(found, images=towers) if found.settings.encoder == "auto" else found

    def make_network(self, net_spec: NetworkSpec) -> "ActingNetwork":
        from mqrl.nets.network import ActingNetwork

        return ActingNetwork(net_spec)

    def value_function(self, spec: EnvSpec, actor: Any, weights: Tensors) -> ValueFunction:
        assert spec.game
        most = spec.game["max_return"]
        return lambda obs, mask, state, action: float(np.tanh(actor.forward(obs, state)[0][0, -1]) * most)

    def schema(self, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
        """A segment has the moves of whole games. Values are the mover's, from -1 to 1.

        `visits` are the search's shares, `searched` is its value, and `outcome` is how the game ended.
        `champion` is the version that searched, or -1 if that was the segment's own.
        """
        assert spec.game
        board, moves = spec.observation.leaves[0].shape, (spec.logits,)
        columns = {"obs.0": (board, F32), "mask": (moves, BOOL), "visits": (moves, F32)}
        columns |= dict.fromkeys(("searched", "outcome"), ((), F32))
        bounds: Bounds = {"visits": (0, 1), "searched": (-1, 1), "outcome": (-1, 1)}
        full, games = self.config.segment_size, self.config.collector.envs
        most = full + games * spec.game["max_moves"]
        return TableSchema(columns, bounds, full, most, header={"champion": ((), I64)})

    def make_sampler(
        self, run: Run, envs: EnvBatch | MultiAgentBatch, rng: np.random.Generator, seed: int
    ) -> Sampler:
        from mqrl.algorithms.alphazero.self_play import SelfPlay

        assert isinstance(envs, MultiAgentBatch)
        assert isinstance(run.schema, TableSchema)
        assert run.champions
        return SelfPlay(
            envs, self._search(run, envs, rng), run.schema, self.settings, run.champions.weights, rng
        )

    def make_contestant(
        self, run: Run, envs: MultiAgentBatch, rng: np.random.Generator, *, varied: bool
    ) -> "VersionPlayer":
        from mqrl.algorithms.alphazero.self_play import Searcher

        return Searcher(self._search(run, envs, rng), self.settings, rng, envs.on_progress, varied=varied)

    def make_trainer(self, run: Run, device: "torch.device") -> "Trainable":
        from mqrl.algorithms.alphazero.trainer import AlphaZeroTrainer

        assert isinstance(run.schema, TableSchema)
        assert run.champions
        return AlphaZeroTrainer(run.policy.net_spec, run.schema.columns, self.config, device, run.champions)

    def replay_bytes(self, policies: PolicyMapping, schema: Schema) -> int:
        assert isinstance(schema, TableSchema)
        return int(size_of(schema.columns) * self.settings.replay_steps)

    def _search(self, run: Run, envs: MultiAgentBatch, rng: np.random.Generator) -> Any:
        from mqrl.algorithms.alphazero.search import Search
        from mqrl.envs.openspiel import OpenSpielEnv

        game = envs.copies[0]
        assert isinstance(game, OpenSpielEnv)
        return Search(game, run.make_forward(run.policy), self.settings, rng)
