"""The run's side of its store: taking it, writing checkpoints in the background, and pruning them."""
