"""The built-in tokenizer backends. The registry imports only the one that is chosen."""
