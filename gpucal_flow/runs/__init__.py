"""Many tasks together: those of one run, and the history of many runs."""
