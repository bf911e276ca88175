"""Launch plans, the executor that runs them, and their cache."""
