"""Many runs: which steps waste the most, what changed, what to ask for, and what keeps failing."""
