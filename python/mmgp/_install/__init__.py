"""Puts the native allocators behind PyTorch, and keeps their settings."""
