"""What the client and the server share: dicts to messages, folding a stream, and statuses.

It is not for users, and may change in any release.
"""
