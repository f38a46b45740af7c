"""Blosc2 `.b2nd` files, which hold one array."""
