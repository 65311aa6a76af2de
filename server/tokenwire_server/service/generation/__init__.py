"""Chat and Complete: from a checked request to the engine, and from its steps to chunks."""
