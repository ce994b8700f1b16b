"""The autoscaler, which says how many collectors the learner can use."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("autoscaler", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
