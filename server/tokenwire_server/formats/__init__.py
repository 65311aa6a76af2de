"""How a model writes a turn: deriving its syntax, reading it, and writing its grammar."""
