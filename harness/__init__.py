"""Starts real servers for the tests and the benchmarks."""
