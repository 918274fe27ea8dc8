"""Applies LoRAs as their layers run, and leaves the base weights as they are."""
