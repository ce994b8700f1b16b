"""The kind of segment that a run's collectors send."""

from mqrl.acting.input_statistics import InputStatistics
from mqrl.acting.network_spec import NetworkSpec
from mqrl.algorithms.ars.rollout import trial_schema
from mqrl.config.algo import A3cSettings, AlphaZeroSettings, ArsSettings, MaddpgSettings
from mqrl.config.settings import Config
from mqrl.errors import BadInput
from mqrl.multiagent.mapping import PolicyEntry, PolicyMapping
from mqrl.wire.multiagent import JOINT, MultiAgentSchema, game_schema, joint_schema
from mqrl.wire.schema import F32, F64, Layout, Schema, SummarySchema
from mqrl.wire.segment import MAX_ARRAYS
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.trajectory import TrajectorySchema


def segment_schema(config: Config, spec: EnvSpec, policies: PolicyMapping, weights: int) -> Schema:
    algo, first = config.algo, next(iter(policies.values()))
    size, envs, info = config.segment_size, config.collector.envs, len(config.env.info)
    if isinstance(algo, A3cSettings):
        return _gradient_format(first.net_spec, weights, size, info)
    if isinstance(algo, ArsSettings):
        return trial_schema(first.net_spec, algo, envs, info)
    if isinstance(algo, AlphaZeroSettings):
        return game_schema(spec, size, envs)
    if not spec.agents:
        return trajectory_schema(first)
    if isinstance(algo, MaddpgSettings):
        joint = joint_schema(spec, size, algo.ensemble)
        parts: dict[str, Schema] = {JOINT: joint}
        arrays = len(joint.columns)
    else:
        lanes = {
            str(entry.number): trajectory_schema(entry) for entry in policies.values() if not entry.frozen
        }
        parts, arrays = dict(lanes), sum(len(schema.layout(0)) for schema in lanes.values())
    if arrays + 10 > MAX_ARRAYS:
        raise BadInput(
            f"A segment would have {arrays:,} arrays, over the limit of {MAX_ARRAYS:,}. Share policies."
        )
    return MultiAgentSchema(parts, list(policies), len(spec.agents), size, info)


def trajectory_schema(entry: PolicyEntry) -> TrajectorySchema:
    """With several agents, it has a column for each that the policy plays, and no `info`."""
    config, state = entry.config, entry.net_spec.state_size
    columns = config.collector.envs * (1 if config.selfplay.enabled else len(entry.agents) or 1)
    info, priorities = (
        0 if entry.agents else len(config.env.info),
        config.replay and config.replay.uses_priorities,
    )
    return TrajectorySchema(
        entry.spec, config.collector.segment_steps, columns, state, info, bool(priorities)
    )


def _gradient_format(net_spec: NetworkSpec, weights: int, steps: int, info_fields: int) -> SummarySchema:
    # In this order, so that a fault is named at its source, and not in the gradient that it spoilt.
    summary = InputStatistics(net_spec).blank_summary()
    fields: Layout = {name: (array.shape, F64) for name, array in summary.items()}
    fields |= {
        "rewards": ((3,), F64),
        "peaks": ((3,), F64),
        "gradient": ((weights,), F32),
        "charts": ((3,), F32),
    }
    optional = {"strays", "peaks"} | (set() if summary["pictures"].size else {"pictures"})
    return SummarySchema(fields, steps, steps, info_fields, frozenset(optional))
