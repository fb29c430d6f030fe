"""Reading a ``DataLoader`` so that it can begin at any batch, for any rank."""
