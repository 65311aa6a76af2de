"""How a model writes a turn: detecting its format, reading it, and writing its grammar."""
