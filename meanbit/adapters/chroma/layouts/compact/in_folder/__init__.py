"""Codes and vectors in an `Index` inside an embedded store's folder."""
