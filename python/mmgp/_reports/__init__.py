"""Turns what was recorded into reports."""
