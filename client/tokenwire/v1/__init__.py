"""The generated messages and stubs of the `tokenwire.v1` protos."""
