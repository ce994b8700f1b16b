"""A simulator whose steps wait, as if for another program."""

import time

from inventory import Inventory


class Waiting(Inventory):
    def step(self, action):
        time.sleep(0.015)
        return super().step(action)
