"""Runs the suite in verify/, and gathers what it judges."""
