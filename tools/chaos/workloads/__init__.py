"""Each module has `prepare`, which works out the reference and returns the Workload."""
