"""Reductions and scans across threads.

The operation need only be associative: values combine in the order of their threads.
"""
