"""Turning a chunk of an array into stored bytes."""
