"""What a checkpoint holds beyond the ``state_dict`` of the pipe's own parts: all else that the run has changed."""
