"""The bar and the lines that a run shows."""
