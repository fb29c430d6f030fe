"""Whether and how the ranks share data out."""
