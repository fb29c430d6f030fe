"""What flows through a pipe, and what a run remembers and reports."""
