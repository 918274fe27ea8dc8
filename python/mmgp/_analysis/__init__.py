"""Makes sense of what the ledger has recorded. Reports, errors and the dashboard share it, so that they agree."""
