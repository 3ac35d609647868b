"""The sampler process, the thread that supervises it, and the thread that publishes."""
