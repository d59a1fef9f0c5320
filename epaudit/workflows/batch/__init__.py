"""`compare`, `record` and `verify` as jobs: one model, a folder, a suite, or all on a cluster."""
