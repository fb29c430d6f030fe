"""What a checkpoint records of the script, so that a resume can tell another experiment."""
