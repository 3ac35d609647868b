"""The fault campaign and the soak. docs/faults.md describes them."""
