"""From an image's file to the ids and features that a model reads."""
