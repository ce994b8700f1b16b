"""The collectors of this machine: its share of the count that the autoscaler asks for."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("collector", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
