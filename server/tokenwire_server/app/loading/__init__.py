"""From settings to a loaded model: chooses each part, and checks that they fit."""
