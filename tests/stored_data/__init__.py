"""Files that each release wrote or read, given to today's code. If a test fails, change the code, never the file.

A release's folder has only what is new in it. Nothing here imports a private module of kvbus.
"""
