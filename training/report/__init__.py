"""A run's report.html, and the list and comparison of runs, made from the run folders' files alone."""
