"""Many runs at once: the runner of experiments, and the search for settings."""
