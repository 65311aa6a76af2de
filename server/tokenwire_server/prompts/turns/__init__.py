"""Finds the turns in a rendered prompt, to mask them or to put sampled ids back."""
