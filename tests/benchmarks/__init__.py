"""Speed, as ratios to peers in one run on one GPU: `python -m tests.benchmarks`."""
