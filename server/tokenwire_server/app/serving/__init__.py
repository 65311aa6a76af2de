"""From a loaded model to a running server: listens, supervises and drains."""
