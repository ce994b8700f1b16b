"""What runs in a supervised process.

A role has a loop, `run(job)`: `collector`, `learner`, `evaluator`, `gateway` and `autoscaler`. Each starts
from `worker`. A process that answers one question and ends has `answer(orders, patience)`: `probe`,
`env_trial`, `learner_trial` and `scorer`. The other modules are their parts.
"""
