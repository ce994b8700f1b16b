"""Several learners that train one run. Rank 0 is the ordinary learner, and the others follow it."""
