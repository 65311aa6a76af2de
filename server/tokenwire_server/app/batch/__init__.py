"""`tokenwire batch`: sends each line of a file to a server, and keeps the results in another."""
