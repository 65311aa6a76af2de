"""Tool calls: one file for each way that model families write them."""
