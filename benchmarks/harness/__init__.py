"""Checks and times contenders, each in a process of its own."""
