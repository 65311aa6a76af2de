"""From settings to a running server: choose the parts, listen, supervise and drain."""
