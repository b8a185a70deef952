"""What accompanies the weights: the manifest, the report, the card and the serve line."""
