"""From a command line to jobs: one run, a sweep, or what is left of either."""
