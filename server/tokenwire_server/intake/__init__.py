"""What the service and both transports need to take a call in: its caller, limits and memory."""
