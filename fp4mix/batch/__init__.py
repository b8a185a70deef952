"""Job lists: export, evaluate, gate, upload."""
