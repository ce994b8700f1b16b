"""The evaluator, which scores versions and keeps the best."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("evaluator", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
