"""What every library is asked to do, and what one run of it yields.

w1     CartPole-v1 as ordinary Python environments, with a 64x64 MLP each for policy and value, rollouts of
       32 steps and 2,048 samples a gradient step, each trained on once. The figure is env steps trained on
       per second, after warm-up. Its ceiling is those environments alone, on all cores, with random actions.
w2     CartPole-v1 with settings tuned for each library, once for each of five seeds. The figure is seconds
       from process start until the last 100 training episodes, a full 100, average 475.
w3     SAC on Pendulum-v1 with settings tuned for each library, once for each of three seeds. The figure is
       seconds from process start until an evaluation of 20 episodes, on the same seeds, averages -200.
w4     ALE/Pong-v5 at 84x84x4 on ale-py's C++ vector environment, with the Nature CNN, rollouts of 32 steps
       and 256 samples a gradient step, each trained on once. The figure is agent steps trained on per
       second, after warm-up, in float32. Where the CPU has bfloat16, mqrl also runs in that.
w5     HalfCheetah-v5 with plain SAC: 256x256, 256 samples a gradient step, one gradient step for each step
       collected, and the actor on every one. The figure is gradient steps per second, after warm-up.
w6-cheetah, w6-walker
       HalfCheetah-v4 to 5,000, and Walker2d-v4 to 2,500. mqrl has no settings and no preset, and a peer has
       its published ones. The figure is seconds from process start until 10 episodes average that. A peer
       is stopped at three times mqrl's median so far, and those with SAC run only the first round.
start  Seconds from process start until the first update on CartPole-v1 is done, five times.

Dropped steps do not count. A peer may use whatever number of environments and processes suits it best.
Keep the machine free of other work, which slows the peers more than it slows mqrl.
"""

from dataclasses import dataclass

# Warm-up counts from the first update.
W1_WARM_S, W1_MEASURE_S = 3.0, 10.0
W4_WARM_S, W4_MEASURE_S = 5.0, 15.0
W5_WARM_S, W5_MEASURE_S = 5.0, 15.0
W7_GROWTH_S, W7_MEASURE_S = 90.0, 20.0
CEILING_MEASURE_S = 5.0
W2_TARGET_RETURN = 475.0
W2_LIMIT_S = 60.0
W3_TARGET_RETURN = -200.0
W3_LIMIT_S = 150.0
W6_TASKS = {"w6-cheetah": ("HalfCheetah-v4", 5000.0), "w6-walker": ("Walker2d-v4", 2500.0)}
W6_LIMIT_S, W6_PEER_FACTOR = 1200.0, 3
FIRST_UPDATE_POLL_S = 0.01

# Time beyond a run's own limit, for starting and stopping, after which it is taken to hang.
OVERRUN_S = 90.0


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
