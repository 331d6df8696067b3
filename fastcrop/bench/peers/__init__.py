"""The baselines: other projects' code, and ours without its speed-ups."""
