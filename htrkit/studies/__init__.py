"""Studies: the config file, its expansion into jobs, their cost estimates, and the executors that run them."""
