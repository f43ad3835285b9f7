"""Judges a trial boot: `judge` decides, on what `evidence` finds."""
