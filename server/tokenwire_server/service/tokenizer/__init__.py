"""The RPCs of TokenizerService, which need no engine."""
