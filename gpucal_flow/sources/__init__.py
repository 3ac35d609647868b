"""Where readings come from. Everything here runs in the sampler process, never in the step."""
