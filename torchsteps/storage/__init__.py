"""The files of a checkpoint: how values are encoded, and how a run's folder is read."""
