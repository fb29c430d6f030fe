"""How a loss counts its batch: what torch's loss functions divide by, and means that go by that."""
