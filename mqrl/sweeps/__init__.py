"""Many runs from one file: searches over settings, repeats over seeds, and comparisons between runs.

A **config** is one choice of the swept settings, and a **trial** is one run: a config under one seed.
"""
