"""What all of a worker's calls share: readiness, the queue, and the engine's state."""
