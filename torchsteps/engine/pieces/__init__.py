"""What a piece is, what it holds, and how it is copied into a pipe."""
