learner: exec .venv/bin/python workers/learner.py
collector: exec .venv/bin/python workers/collector.py
evaluator: exec .venv/bin/python workers/evaluator.py
autoscaler: exec .venv/bin/python workers/autoscaler.py
