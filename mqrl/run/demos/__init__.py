"""The sources of `start.demos`: a controller that collectors play, and data sets that are checked."""
