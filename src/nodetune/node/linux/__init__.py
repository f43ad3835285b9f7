"""Readers of the kernel's and systemd's files, and the basic ways to write and to run programs.

A `tree` is a live node, an image or an archive. `collecting` and `reads` copy from one into a
snapshot. `hardware` collects what `machine` reads, and `unit_files` what `service` reads.
"""
