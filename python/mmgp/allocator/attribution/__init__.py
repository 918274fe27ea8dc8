"""Who holds memory: the native ledgers, the names for what they note, and the reports."""
