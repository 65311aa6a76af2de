"""Audio files as samples, and those as the clips that a model can hear."""
