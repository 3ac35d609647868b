"""The calls of PyTorch models: the batches of an inference, and an evaluation that has no DataLoader."""
