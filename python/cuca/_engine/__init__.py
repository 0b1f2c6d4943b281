"""Drives the native engine for `cuca.model`: loading, requests, detokenizing and waiting."""
