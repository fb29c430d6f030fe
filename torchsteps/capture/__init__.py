"""Recording the work of a batch once, and replaying it."""
