"""The learner. If the run does not exist yet, it records one for MQRL_TARGET."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("learner", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
