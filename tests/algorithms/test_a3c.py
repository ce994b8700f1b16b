import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from mqrl.errors import Corrupt
from tests.support.small_runs import assert_same_tensors, small_run

# Plain steps, so that the gradient can be read off the weights.
SGD = {"algo__optimizer": "sgd", "algo__max_grad_norm": 1e9, "algo__value_lr_ratio": 1, "algo__entropy": 0.1}
SGD |= {"algo__absorb_shifts": False}
SMALL = {"collector__envs": 3, "collector__segment_steps": 12, "collector__vector": "python"}


def a3c(env, kwargs=None, **settings):
    return small_run(env, "a3c", kwargs, **{**SMALL, **settings})


class Obvious:
    """A3C's loss one step at a time, in float64, from torch's own cells and distributions."""

    def __init__(self, acting, config):
        self.algo, self.memory = config.algo, config.network.memory
        self.w = {name: torch.tensor(array).double().requires_grad_() for name, array in acting.items()}

    def layer(self, name, x):
        return self.w[f"{name}.weight"] @ x + self.w[f"{name}.bias"]

    def look(self, obs, state):
        """The head's output, the value, and the next memory."""
        w = self.w
        x = ((torch.tensor(obs).float() - w["inputs.mean"]) * w["inputs.scale"]).clamp(-10, 10)
        features = self.layer("encoder.mlp.0", x).tanh()
        if self.memory == "none":
            judged = self.layer("value_encoder.mlp.0", x).tanh()
        else:
            core = [w[f"core.{side}.{kind}"] for kind in ("weight", "bias") for side in ("input", "hidden")]
            features = judged = state = torch.gru_cell(features[None], state[None], *core)[0]
        return self.layer("policy", features), self.layer("value", judged)[0] * w["value_scale"], state

    def distribution(self, out, rollout, t, n):
        if rollout["real"].size:
            return Normal(out, self.w["log_std"].exp()), torch.tensor(rollout["real"][t, n])
        legal = torch.tensor(rollout["mask"][t, n]) if "mask" in rollout else torch.tensor(True)
        return Categorical(logits=out.where(legal, -1e9)), torch.tensor(int(rollout["choice"][t, n, 0]))

    def gradient(self, rollout):
        s, obs, (length, envs) = self.algo, rollout["obs.0"], rollout["valid"].shape
        last = dict(zip(map(tuple, np.argwhere(rollout["truncated"])), rollout["final.0"], strict=True))
        logps, entropies, values, advantages = [], [], [], []
        for n in range(envs):
            state, errors = torch.tensor(rollout.get("state", np.zeros((envs, 0)))[n]).double(), []
            ended = rollout["terminated"][:, n] | rollout["truncated"][:, n]
            for t in range(length):
                out, value, state = self.look(obs[t, n], state)
                policy, action = self.distribution(out, rollout, t, n)
                logps.append(policy.log_prob(action).sum())
                entropies.append(policy.entropy().sum())
                values.append(value)
                after = self.look(last.get((t, n), obs[t + 1, n]), state)[1].item()
                after = 0 if rollout["terminated"][t, n] else after
                errors.append(float(rollout["reward"][t, n]) + s.gamma * after - value.item())
                state = torch.zeros_like(state) if ended[t] else state
            for t in reversed(range(length - 1)):
                errors[t] += 0 if ended[t] else s.gamma * s.gae_lambda * errors[t + 1]
            advantages += errors
        advantage, value = torch.tensor(advantages, dtype=torch.float64), torch.stack(values)
        standard = (advantage - advantage.mean()) / advantage.std(correction=0)
        miss = (value - (value.detach() + advantage)) / self.w["value_scale"]
        loss = -standard * torch.stack(logps) + s.value_weight * miss**2 / 2
        (loss - s.entropy.start * torch.stack(entropies)).mean().backward()
        return {name: tensor.grad.numpy() for name, tensor in self.w.items() if tensor.grad is not None}


def segment_and_local_gradient(run, slot=0, steps=None):
    rollout, kept = run.sampler(slot)._rollout, []
    record = rollout.record
    rollout.record = lambda should_end: kept.append(record(should_end)) or kept[0]
    segment = run.collect(slot, steps)
    del rollout.record
    return segment, Obvious(run.acting(), run.config).gradient(kept[0])


def applied_gradient(run, *segments):
    """From how far the weights moved, less the momentum and the rescaling of the value head."""
    before = run.trainer.save()
    run.update(*segments)
    after = run.trainer.save()
    for name in ("value.weight", "value.bias"):
        after[name] *= after["value_scale"] / before["value_scale"]
    return {
        name: (before[name] - after[name]) / run.config.algo.lr.start
        - 0.9 * before[f"optimizer.first.{name}"]
        for name, tensor in run.trainer.network.named_parameters()
        if tensor.numel()
    }


def assert_same_gradient(applied, local):
    assert all(np.abs(part).max() > 1e-4 for name, part in applied.items() if "weight" in name)
    assert_same_tensors(applied, {name: local[name] for name in applied}, atol=3e-5)


@pytest.mark.parametrize(
    ("env", "kwargs", "memory"),
    [
        ("CartPole-v1", {}, "none"),
        ("CartPole-v1", {}, "gru"),
        ("Pendulum-v1", {"max_episode_steps": 5}, "none"),
        ("Pendulum-v1", {"max_episode_steps": 5}, "gru"),
        ("Acrobot-v1", {"max_episode_steps": 7}, "none"),
    ],
)
def test_the_applied_gradient_is_the_one_computed_locally_on_the_same_rollout(env, kwargs, memory):
    run = a3c(env, kwargs, network__memory=memory, algo__lr=0.05, **SGD)
    run.train(3)  # so that the normaliser, the value scale and the memory are no longer blank
    segment, local = segment_and_local_gradient(run)
    assert_same_gradient(applied_gradient(run, segment), local)


def test_gradients_of_several_collectors_are_averaged_by_their_steps():
    run = a3c("CartPole-v1", algo__lr=0.05, **SGD)
    run.train(3)
    (full, first), (short, second) = segment_and_local_gradient(run), segment_and_local_gradient(run, 1, 4)
    assert (full["steps"], short["steps"]) == (36, 12)
    mean = {name: 0.75 * first[name] + 0.25 * second[name] for name in first}
    assert_same_gradient(applied_gradient(run, full, short), mean)


def test_a_late_gradient_is_applied_as_its_own_version_made_it():
    run = a3c("CartPole-v1", algo__lr=0.05, **SGD)
    run.train(3)
    segment, local = segment_and_local_gradient(run, slot=1)
    run.train(2)
    assert_same_gradient(applied_gradient(run, segment), local)


def test_the_normaliser_counts_what_every_collector_saw():
    run = a3c("Numbered")
    run.update(run.collect(0), run.collect(1, steps=6))
    seen = np.repeat([0, 1, 2, 3, 4, 5], [12, 12, 12, 6, 6, 6])
    saved = run.trainer.save()
    found = [saved[f"normalizer.{name}"].item() for name in ("count", "mean", "variance")]
    assert found == pytest.approx([54, seen.mean(), seen.var()])


@pytest.mark.parametrize(("fault", "field"), [("obs", "observations"), ("reward", "rewards")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_spoilt_gradient_is_refused_with_its_cause_named_and_the_next_is_sound(fault, field):
    run = a3c("Poisoned", {"fault": fault}, network__memory="lstm")
    with pytest.raises(Corrupt, match=f"'{field}' has a NaN or infinite value"):
        run.collect()
    assert run.train(1)["skipped"] == 0


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("MaskedCounter", {}),
        ("OneLegal", {}),
        ("Strict", {"observation": "camera and joints", "action": "nested"}),
        ("Strict", {"observation": "two", "action": "float64"}),
        ("uneven", {"mode": "NEXT_STEP", "masks": "info"}),
    ],
)
def test_masks_images_and_nested_spaces_train(env, kwargs):
    run = a3c(env, kwargs)
    before = run.trainer.save()["value.weight"]
    assert run.train(2)["skipped"] == 0
    assert (run.trainer.save()["value.weight"] != before).any()


def test_a_truncated_episode_is_valued_as_if_it_went_on():
    run = a3c("Constant", collector__envs=1)
    run.train(150)
    assert run.policy().value(np.ones(1, np.float32)) == pytest.approx(10, abs=0.5)


def test_memory_learns_to_recall_a_cue():
    run = a3c("Recall", collector__envs=16, collector__segment_steps=18, network__memory="gru")
    run.train(60)
    assert run.score(32) == 1


def test_a_restart_changes_nothing_even_in_the_schedule_that_collectors_follow():
    entropy = {"kind": "linear", "start": 0.5, "end": 0, "steps": 1000}
    straight, broken = (a3c("CartPole-v1", algo__entropy=entropy) for _ in range(2))
    straight.train(6)
    broken.train(3)
    broken.restart()
    broken.train(3)
    assert_same_tensors(broken.trainer.save(), straight.trainer.save())
    assert broken.acting()["orders.steps"] == 6 * 36


@pytest.mark.parametrize(("settings", "coasts"), [({}, False), ({"algo__adam_momentum": 0.9}, True)])
def test_by_default_a_gradient_moves_the_weights_only_in_its_own_update(settings, coasts):
    run = a3c("Arms", **settings)
    run.update(segment := run.collect())
    before = run.trainer.save()["policy.bias"].copy()
    run.update(segment | {"gradient": np.zeros_like(segment["gradient"])})
    assert before.any()
    assert (run.trainer.save()["policy.bias"] != before).any() == coasts
