"""Runs a command under a Session: here for `gpucal run`, or in a container that has only Python."""
