"""Going on from a checkpoint: in the same run, in a branch, or only to look."""
