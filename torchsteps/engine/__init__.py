"""The pipe, the context and the run. The core knows none of the pieces that are built on it."""
