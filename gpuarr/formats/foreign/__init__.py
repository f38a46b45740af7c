"""Readers for other programs' files. None of them unpickles or runs anything."""
