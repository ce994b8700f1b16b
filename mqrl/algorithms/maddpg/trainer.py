"""MADDPG (Lowe et al. 2017): an actor sees only its own agent, and its critic the other agents too.

Agents that share a policy share its critic, which is shown the agent that it judges first.
"""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mqrl.acting.priorities import in_units, learned_rewards
from mqrl.algorithms.ddpg.trainer import SATURATION_PENALTY
from mqrl.algorithms.maddpg import MaddpgSettings
from mqrl.config.settings import Config
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping, matching
from mqrl.nets.critics import BoundedPolicy, Critics
from mqrl.training.gpu.runner import Runner
from mqrl.training.gpu.transfer import Parts, Weights
from mqrl.training.interface import prefixed
from mqrl.training.optimizer import Optimizer
from mqrl.training.replay.window import Window
from mqrl.training.replay_trainer import Numbers, ReplayTrainer
from mqrl.training.scales import InputScaler, ValueScale, huber
from mqrl.wire.multiagent import JOINT, by_part
from mqrl.wire.schema import Layout
from mqrl.wire.tensors import Tensors, under


class View(NamedTuple):
    """A minibatch at one moment, for the agents of one policy in turn: [agents x N, ...]."""

    features: Tensor
    action: Tensor
    present: Tensor
    mask: Tensor | None
    member: Tensor


class MaddpgTrainer(ReplayTrainer):
    replay: Window

    def __init__(
        self, mapping: PolicyMapping, agents: list[str], columns: Layout, config: Config, device: torch.device
    ) -> None:
        super().__init__(config, device, custom=False)
        self.replay = Window(columns, self.settings.replay_steps)
        self.policies = [_Policy(entry, self._runner) for entry in mapping.values()]
        widths = {agent: policy.width for policy in self.policies for agent in policy.entry.agents}
        for policy in self.policies:
            policy.add_critics(agents, widths)
        self._weights = Weights(self._actors_state().copy, changing=False)

    @property
    def variant(self) -> Hashable:
        return tuple(policy.due(self.gradient_steps) for policy in self.policies)

    def learn(self, rows: Numbers) -> dict[str, Tensor]:
        numbers: dict[str, Tensor] = {}
        now = [policy.now(rows) for policy in self.policies]
        then = [policy.then(rows, self.rng) for policy in self.policies]
        shown_now, shown_then = self._by_agent(now), self._by_agent(then)
        for policy, view, after in zip(self.policies, now, then, strict=True):
            if policy.entry.frozen:
                continue
            s, seen = policy.settings, policy.surroundings(view, shown_now)
            with torch.no_grad():
                later = policy.target["critic"](policy.surroundings(after, shown_then), after.action).amin(0)
                target = policy.of_agents(rows["reward"]) + s.gamma * after.present * later
            charts = policy.fit_critics(view, seen, target, self.steps)
            actors_due, target_due = policy.due(self.gradient_steps)
            if actors_due:
                charts |= policy.fit_actors(view, seen, self.rng, self.steps)
            if target_due:
                policy.move_target()
            named = policy.entry.name and f"policies/{policy.entry.name}/"
            numbers |= {named + name: value for name, value in charts.items()}
        return numbers

    def gradient_step(self, rng: np.random.Generator) -> Mapping[str, Tensor]:
        sample = self.replay.sample(self.settings.minibatch_size, rng)
        for policy in self.policies:  # on the host, where no CUDA graph fixes the unit
            agents, scale = list(policy.entry.agents), policy.scale
            reward = learned_rewards(sample["reward"][:, agents], policy.settings)
            sample["reward"][:, agents] = in_units(reward, scale.rewards.limit, scale.unit)
        return self._runner.run(self.learn, sample, self.rng, self.steps, self.variant)

    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        charts = super().update(segments, updates, steps)
        return {**charts, "skipped": sum(own.skipped for p in self.policies for own in p.optimizers.values())}

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        super().apply_settings(config, of_policy)
        for policy in self.policies:
            settings = of_policy[policy.entry.name].algo
            assert isinstance(settings, MaddpgSettings)
            policy.settings = settings
            for optimizer in policy.optimizers.values():
                optimizer.configure(settings.max_grad_norm)

    def add_to_replay(self, segments: Sequence[Tensors]) -> int:
        joint = [parts[JOINT] for parts in map(by_part, segments) if JOINT in parts]
        for policy in self.policies:
            if joint and not policy.entry.frozen:
                policy.observe(joint, trained=self.gradient_steps > 0)
        return sum(map(self.replay.add, joint))

    def load_weights(self, arrays: Tensors) -> None:
        """Loads the actors that `arrays` has. A critic is in no version, as it fits only its own run."""
        for policy in self.policies:
            if own := under(policy.entry.prefix, arrays):
                policy.scaler.load(own)
                for member, pair in enumerate(zip(policy.actors, policy.target["actors"], strict=True)):
                    for actor in pair:
                        actor.load_arrays(own | under(_of_member(member), own))

    def saved_state(self) -> dict[str, Any]:
        state = super().saved_state()
        for policy in self.policies:
            state |= prefixed(policy.entry.prefix, policy.saved_state())
        return state

    def restore(self, arrays: Tensors) -> None:
        super().restore(arrays)
        for policy in self.policies:
            policy.use_scale()

    def _actors_state(self) -> Numbers:
        """An ensemble's first member has the names of a plain policy, and member K has `member.K.` more."""
        state: Numbers = {}
        for policy in self.policies:
            for member, actor in enumerate(policy.actors):
                state |= prefixed(policy.entry.prefix + _of_member(member), actor.state_dict())
        return state

    def _version_parts(self, arrays: Tensors) -> Parts:
        parts: Parts = {"acting": dict(arrays), "rest": {}}
        for policy in self.policies:
            prefix, explores = policy.entry.prefix, not policy.entry.frozen
            exploration = {
                "warming_up": self.warming_up,
                "noise_scale": policy.settings.noise_scale.at(self.steps),
            }
            parts["acting"] |= {
                f"{prefix}orders.{n}": np.array(x * explores, np.float32) for n, x in exploration.items()
            }
            parts["rest"] |= prefixed(prefix, policy.scaler.arrays())
        return parts

    def _by_agent(self, views: list[View]) -> dict[int, Tensor]:
        """Returns what critics see of each agent: its features and action, or zeros while it is absent."""
        shown: dict[int, Tensor] = {}
        for policy, view in zip(self.policies, views, strict=True):
            both = torch.cat([view.features, view.action], dim=1) * view.present[:, None]
            shown.update(zip(policy.entry.agents, both.chunk(len(policy.entry.agents)), strict=True))
        return shown


class _Policy:
    """One policy's actors, critics, target networks and optimisers."""

    def __init__(self, entry: PolicyEntry, runner: Runner) -> None:
        self.entry, self._runner, device = entry, runner, runner.device
        assert isinstance(entry.config.algo, MaddpgSettings)
        self.settings = entry.config.algo
        self.actors: list[Any] = [
            BoundedPolicy(entry.net_spec).to(device) for _ in range(self.settings.ensemble)
        ]
        self.inputs = self.actors[0].inputs
        self.scaler, self.scale = InputScaler(self.inputs), ValueScale()
        self._unit, self._huber_threshold = torch.ones(2, device=device)
        for actor in self.actors:
            actor.inputs = self.inputs
        self.width = sum(self.inputs.widths.values()) + entry.spec.logits + entry.spec.continuous_size

    def add_critics(self, agents: list[str], widths: dict[int, int]) -> None:
        s, network = self.settings, self.entry.config.network
        seen = matching(s.critic_sees, agents, "algo.critic_sees")
        self._others = [[other for other in seen if other != agent] for agent in self.entry.agents]
        self._others_width = max(sum(widths[other] for other in others) for others in self._others)
        sizes = [self.width + self._others_width, *network.hidden, 1]
        self.critic = Critics(None, sizes, s.critics, network).to(self._runner.device)
        self.online = nn.ModuleDict({"actors": nn.ModuleList(self.actors), "critic": self.critic})
        self.target: Any = copy.deepcopy(self.online).requires_grad_(False)
        self._pairs: Any = list(self.target.parameters()), list(self.online.parameters())
        self.optimizers = {
            role: Optimizer(module.named_parameters(), s.max_grad_norm, kind=s.optimizer)
            for role, module in self.online.items()
        }

    def due(self, gradient_steps: int) -> tuple[bool, bool]:
        """Returns whether the next step trains the actors, and whether it moves the target."""
        s = self.settings
        return not gradient_steps % s.actor_every_minibatches, not (
            gradient_steps + 1
        ) % s.target_every_minibatches

    def now(self, rows: Numbers) -> View:
        """Returns the observations before the step, with the actions that were taken."""
        action = self.actors[0].action_vector(self._stack(rows, "choice").long(), self._stack(rows, "real"))
        return self._view(rows, "obs", "mask", "acts")._replace(action=action)

    @torch.no_grad()
    def then(self, rows: Numbers, rng: np.random.Generator) -> View:
        """Returns the observations after the step, with the actions that the target actors would take."""
        view = self._view(rows, "next", "next_mask", "goes_on")
        discrete, continuous = self.actors[0].greedy(_outputs(self.target["actors"], view), view.mask)
        if scale := self.settings.target_noise:
            size = tuple(continuous.shape)
            noise = self._runner.noise(lambda rng: rng.standard_normal(size), rng)
            continuous = (continuous + scale * noise.clamp(-2.5, 2.5)).clamp(-1, 1)
        return view._replace(action=self.actors[0].action_vector(discrete, continuous))

    def surroundings(self, view: View, shown: dict[int, Tensor]) -> Tensor:
        """Returns the critic's input, all but the agent's own action."""
        blank = view.features.new_zeros(len(view.features) // len(self._others), 0)
        rows = [torch.cat([blank, *(shown[other] for other in others)], dim=1) for others in self._others]
        padded = [nn.functional.pad(row, (0, self._others_width - row.shape[1])) for row in rows]
        return torch.cat([view.features, torch.cat(padded)], dim=1)

    def fit_critics(self, view: View, seen: Tensor, target: Tensor, steps: int) -> dict[str, Tensor]:
        s, error = self.settings, self.critic(seen, view.action) - target
        losses = s.mse_weight * error.square() if s.loss == "mse" else huber(error, self._huber_threshold)
        loss = _mean(losses.mean(0), view)
        self.optimizers["critic"].step(loss, self._runner.at(self.settings.critic_lr, steps))
        return {"value_loss": loss.detach(), "q": _mean(target, view) * self._unit}

    def fit_actors(self, view: View, seen: Tensor, rng: np.random.Generator, steps: int) -> dict[str, Tensor]:
        """Each member of an ensemble learns from the episodes that it played."""

        def gumbel(like: Tensor) -> Tensor:
            size = tuple(like.shape)
            return self._runner.noise(lambda rng: rng.gumbel(size=size), rng)

        out = _outputs(self.actors, view)
        action = self.actors[0].relaxed_action(out, view.mask, gumbel)
        loss = _mean(SATURATION_PENALTY * out.square().mean(1) - self.critic(seen, action)[0], view)
        self.optimizers["actors"].step(loss, self._runner.at(self.settings.lr, steps))
        return {"policy_loss": loss.detach()}

    @torch.no_grad()
    def move_target(self) -> None:
        torch._foreach_lerp_(self._pairs[0], self._pairs[1], self.settings.target_tau)

    def observe(self, segments: Sequence[Tensors], *, trained: bool) -> None:
        agents, limit = list(self.entry.agents), self.settings.clip_rewards or np.inf
        self.scaler.add(
            {
                n: np.concatenate([s[f"{a}.obs.{n}"][s["acts"][:, a]] for s in segments for a in agents])
                for n in self.scaler.needed
            }
        )
        acts, goes_on = (
            np.concatenate([s[name][:, agents] for s in segments]) for name in ("acts", "goes_on")
        )
        grids = [s["reward"][:, agents].clip(-limit, limit) for s in segments]
        ratio = self.scale.add(grids, int(acts.sum()), int((acts & ~goes_on).sum()), self.settings)
        if ratio and trained:  # values stay what they were
            with torch.no_grad():
                torch._foreach_mul_(self.critic.head + self.target["critic"].head, ratio)
        self.use_scale()

    def use_scale(self) -> None:
        self._unit.fill_(self.scale.unit)
        self._huber_threshold.fill_(self.scale.huber_threshold(self.settings))

    def of_agents(self, table: Tensor) -> Tensor:
        """Picks this policy's agents from [N, all agents], and lays them end to end as [agents x N]."""
        return torch.cat([table[:, agent] for agent in self.entry.agents])

    def saved_state(self) -> dict[str, Any]:
        state = self.online.state_dict() | prefixed("target.", self.target.state_dict())
        for role, optimizer in self.optimizers.items():
            state |= optimizer.state(f"optimizer.{role}.")
        return state | self.scaler.arrays() | self.scale.arrays()

    def _view(self, rows: Numbers, obs: str, mask: str, present: str) -> View:
        spec = self.entry.spec
        features, _ = self.inputs(
            [self._stack(rows, f"{obs}.{n}") for n in range(len(spec.observation.leaves))]
        )
        masks = self._stack(rows, mask) if spec.mask_in else None
        flags, member = self.of_agents(rows[present]).float(), self.of_agents(rows["member"]).long()
        return View(features, features[:, :0], flags, masks, member)

    def _stack(self, rows: Numbers, name: str) -> Tensor:
        return torch.cat([rows[f"{agent}.{name}"] for agent in self.entry.agents])


def _outputs(actors: Sequence[Any], view: View) -> Tensor:
    outs: list[Tensor] = [actor.policy(actor.encoder(view.features, [])) for actor in actors]
    if len(outs) == 1:
        return outs[0]
    return torch.stack(outs).gather(0, view.member[None, :, None].expand(1, *outs[0].shape))[0]


def _mean(values: Tensor, view: View) -> Tensor:
    return (values * view.present).sum() / view.present.sum().clamp(min=1)


def _of_member(member: int) -> str:
    return f"member.{member}." if member else ""
