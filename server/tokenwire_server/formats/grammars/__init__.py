"""The grammar writer, which holds a model to a schema in its own `Syntax`."""
