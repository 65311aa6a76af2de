"""Renders conversations with a model's Jinja chat template."""
