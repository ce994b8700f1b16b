"""What every library is asked to do, and what one run of it yields.

W1  PPO on CartPole-v1 as ordinary Python environments, with a 64x64 MLP, rollouts of 32 steps and 2,048
    samples a gradient step, each trained on once. The figure is env steps trained on per second.
W2  CartPole-v1 with the library's own tuned settings, once for each of five seeds. The figure is seconds
    from process start until the last 100 training episodes, a full 100, average 475.
W3  SAC on Pendulum-v1 with the library's own tuned settings, once for each of three seeds. The figure is
    seconds from process start until an evaluation of 20 episodes, on the same seeds, averages -200. Beside
    it stand gradient steps a second at equal size: 256x256 networks, 256 samples, one step an env step.
W4  PPO on ALE/Pong-v5 at 84x84x4, with the Nature CNN, rollouts of 32 steps and 256 samples a gradient
    step, each trained on once. The figure is agent steps trained on per second.

Dropped steps do not count. A peer may use whatever number of environments and threads suits it best.
"""

from dataclasses import dataclass

# Warm-up counts from the first update.
W1_WARM_S, W1_MEASURE_S = 3.0, 12.0
W4_WARM_S, W4_MEASURE_S = 10.0, 25.0
W2_SEEDS = (1, 2, 3, 4, 5)
W2_TARGET_RETURN = 475.0
W2_LIMIT_S = 120.0
W3_SEEDS = (1, 2, 3)
W3_TARGET_RETURN = -200.0
W3_LIMIT_S = 180.0
W3_MEASURE_S = 8.0

# Time beyond a run's own limit, for starting and stopping, after which it is taken to hang.
OVERRUN_S = 120.0


@dataclass(frozen=True)
class Run:
    seed: int
    steps: int
    seconds: float
    dropped_steps: int = 0
    peak_pss_mb: float | None = None
    solved: bool | None = None

    @property
    def steps_per_s(self) -> float:
        return self.steps / self.seconds
