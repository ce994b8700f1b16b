learner: exec .venv/bin/python workers/learner.py
collector: exec .venv/bin/python workers/collector.py
