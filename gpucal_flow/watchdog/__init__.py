"""Hung and idle work: noticing it, keeping the evidence, and ending it if that was asked for."""
