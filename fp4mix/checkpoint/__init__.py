"""Reading and writing tensor files, local or from the Hub."""
