"""gpucal beside its peers, each in a real Metaflow step over the same scripted driver."""
