"""Runs offloaded models: hooks their modules, and schedules uploads and evictions around each call."""
