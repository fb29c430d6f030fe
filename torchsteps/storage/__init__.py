"""Where a run's checkpoints are kept, in a folder or at a URL, and the files that they consist of."""
