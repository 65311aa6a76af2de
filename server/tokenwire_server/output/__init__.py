"""Generated ids to ordered events: decoding, stop strings, and where a choice ends."""
