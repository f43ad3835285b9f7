#!/usr/bin/python3 -S
"""Holds a perf event open on itself, which keeps the scheduler's hooks for such events on."""

import ctypes
import os
import signal
import struct

PERF_EVENT_OPEN, SOFTWARE, DUMMY, SIZE = 298, 1, 9, 64

attributes = struct.pack("=IIQ48x", SOFTWARE, SIZE, DUMMY)
arguments = map(ctypes.c_long, (0, -1, -1, 0))  # this process, any CPU, no group, no flags
ctypes.CDLL(None).syscall(PERF_EVENT_OPEN, attributes, *arguments)
if os.fork() == 0:
    signal.pause()
