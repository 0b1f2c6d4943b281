"""Checks a device against the CPU engine."""
