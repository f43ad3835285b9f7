"""Measurements for `verify`. They need only the standard library, and travel in a command."""
