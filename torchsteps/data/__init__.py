"""Reading data: where a pass is in it, how it gets back there, and how ranks share it out."""
