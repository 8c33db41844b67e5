"""Codes and vectors in each record's metadata, so that every client of a server has them."""
