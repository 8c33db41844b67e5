"""Comparing, copying and merging the records of two collections."""
