"""Finds, builds and loads the native libraries."""
