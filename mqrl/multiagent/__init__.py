"""Several policies in one run: the policy map, opponents, the gate and ratings."""
