"""The flight recorder, which notes when critical pods lose time, and to whom."""
