"""The Tokenwire server. It is private and may change in any release, except for `plugin`."""
