"""From a tree of pieces to function calls, and from the first setup to the last teardown."""
