"""The kind of segment that a run's collectors send."""

from mqrl.acting.input_statistics import InputStatistics
from mqrl.acting.plan import Plan
from mqrl.acting.roster import PolicyEntry, Roster
from mqrl.acting.trials import trial_format
from mqrl.config.algorithms import A3cSettings, ArsSettings
from mqrl.config.replay import AlphaZeroSettings, MaddpgSettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.wire.form import F32, F64, DigestFormat, Form, Layout
from mqrl.wire.match import JOINT, MatchFormat
from mqrl.wire.rows import game_format, joint_format
from mqrl.wire.segment import MAX_ARRAYS
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.trajectory import TrajectoryFormat


def segment_form(config: Config, spec: EnvSpec, policies: Roster, weights: int) -> Form:
    algo, first = config.algo, next(iter(policies.values()))
    size, envs, info = config.segment_size, config.collector.envs, len(config.env.info)
    if isinstance(algo, A3cSettings):
        return _gradient_format(first.plan, weights, size, info)
    if isinstance(algo, ArsSettings):
        return trial_format(first.plan, algo, envs, info)
    if isinstance(algo, AlphaZeroSettings):
        return game_format(spec, size, envs)
    if not spec.agents:
        return trajectory_format(first)
    if isinstance(algo, MaddpgSettings):
        joint = joint_format(spec, size, algo.ensemble)
        parts: dict[str, Form] = {JOINT: joint}
        arrays = len(joint.columns)
    else:
        lanes = {
            str(entry.number): trajectory_format(entry) for entry in policies.values() if not entry.frozen
        }
        parts, arrays = dict(lanes), sum(len(form.layout(0)) for form in lanes.values())
    if arrays + 10 > MAX_ARRAYS:
        raise BadInput(
            f"A segment would have {arrays:,} arrays, over the limit of {MAX_ARRAYS:,}. Share policies."
        )
    return MatchFormat(parts, list(policies), len(spec.agents), size, info)


def trajectory_format(entry: PolicyEntry) -> TrajectoryFormat:
    """With several agents, it has a column for each that the policy plays, and no `info`."""
    config, state = entry.config, entry.plan.state_size
    columns = config.collector.envs * (1 if config.selfplay.enabled else len(entry.agents) or 1)
    info, priorities = (
        0 if entry.agents else len(config.env.info),
        config.replay and config.replay.uses_priorities,
    )
    return TrajectoryFormat(
        entry.spec, config.collector.segment_steps, columns, state, info, bool(priorities)
    )


def _gradient_format(plan: Plan, weights: int, steps: int, info_fields: int) -> DigestFormat:
    # In this order, so that a fault is named at its source, and not in the gradient that it spoilt.
    summary = InputStatistics(plan).blank_summary()
    fields: Layout = {name: (array.shape, F64) for name, array in summary.items()}
    fields |= {
        "rewards": ((3,), F64),
        "peaks": ((3,), F64),
        "gradient": ((weights,), F32),
        "charts": ((3,), F32),
    }
    optional = {"strays", "peaks"} | (set() if summary["pictures"].size else {"pictures"})
    return DigestFormat(fields, steps, steps, info_fields, frozenset(optional))
