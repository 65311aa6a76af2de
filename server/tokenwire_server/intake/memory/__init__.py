"""The one owner of the memory that open calls may take.

`costs` estimates what each part of a call takes, and a call holds that in one of its `leases`. Only
the leases use the `budget`, which decides who goes ahead and who is refused. The others wait in its
`queue`, where teams take `turns`. `host` reads how much memory there really is.
"""
