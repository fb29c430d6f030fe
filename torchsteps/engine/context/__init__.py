"""What all pieces of one run share, and the view of it that a user's piece gets."""
