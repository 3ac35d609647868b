"""This folder goes on the PYTHONPATH of a task's children. Its modules import nothing of ours until torch loads."""
