"""A gateway for outside simulators. It listens on MQRL_GATEWAY, by default tcp://127.0.0.1:5555."""

import os
import sys

import mqrl

if __name__ == "__main__":
    sys.exit(mqrl.serve("gateway", default_target=os.environ.get("MQRL_TARGET", "CartPole-v1")))
