"""Decides when a request may go to a worker, and keeps it in the router until then.

`gate` has the rules, and `queue` the order. `thrashing` tells whether it pays to wait for cache space.
"""
