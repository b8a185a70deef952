"""Recipes, and the plan that a recipe makes of a model."""
