"""Answers those who ask for what only the older package of this name has."""

ABSENT = ("shared_state", "get_cache", "clear_caches", "safetensors2", "quant_router", "split_linear_modules")


def explain(name: str) -> str:
    return f"Only the older package named mmgp has {name}. Our page docs/migrating.md says what to use instead."
