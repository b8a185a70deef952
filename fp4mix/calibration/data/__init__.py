"""From files and datasets to samples of tokens."""
