"""Several processes that take calls on the same ports and engine, and look like one server."""
