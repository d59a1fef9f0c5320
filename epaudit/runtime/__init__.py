"""Executes runs: environments, worker processes, their schedule, and engine caches."""
