"""The collectors of this machine: as many as the run's collector.count says."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("collector", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
