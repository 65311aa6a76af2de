"""Checks the parts of a request, and turns them into the types of the layers below."""
