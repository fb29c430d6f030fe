"""Old paths of imports."""
