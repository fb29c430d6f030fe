"""The files of a run: writing, uploading and removing them."""
