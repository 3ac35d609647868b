"""How a task's children are reached: by `gpucal.pth` where gpucal is installed, or with this folder on PYTHONPATH.

Its modules import nothing of ours until torch loads or the GPUs idle.
"""
