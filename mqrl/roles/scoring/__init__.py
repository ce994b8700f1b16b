"""Playing a version to score it: for the evaluator, the self-play gate and `mqrl eval`."""
