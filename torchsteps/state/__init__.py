"""Finding, comparing, restoring and encoding the state that objects hold. Nothing here knows of pipes."""
