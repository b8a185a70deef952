"""Publishing an export on the Hub."""
