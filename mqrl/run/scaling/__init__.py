"""How many collectors a run should have: by the learner's hunger, or by an order."""
