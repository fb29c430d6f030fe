"""All that differs between devices. It asks what a device can do, so a new kind needs no code of its own."""
