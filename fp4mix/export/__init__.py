"""The pipeline, its targets, verification and publishing."""
