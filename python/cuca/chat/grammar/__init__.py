"""Writes the grammar that holds a reply to its shape."""
