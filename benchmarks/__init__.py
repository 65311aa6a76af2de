"""Measurements beside peers in the same run. See docs/performance.md."""
