"""Checks that an adapter, a folder of new weights or a transfer fits the served model."""
