"""Moving weights between holders: files, learner ranks and server ranks. One planner serves them all."""
