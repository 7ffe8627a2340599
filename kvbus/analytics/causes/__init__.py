"""Gives each uncached token of a request its cause. It does no I/O.

`history` remembers what became of each block, and `conversations` what each conversation last sent. With them,
`explainer` looks a prompt up as it is routed. When the engine's hit is known, that becomes the request's `account`.
"""
