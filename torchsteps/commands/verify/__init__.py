"""``torchsteps verify``: proving a resume for the user's own script."""
