"""Whether a policy works: held-out error, rollouts, and the report."""
