"""Runs a model a layer at a time. It knows no plans or formats."""
