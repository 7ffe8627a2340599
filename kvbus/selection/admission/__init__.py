"""Decides when a request may go to a worker, and keeps it in the router until then.

`gate` has the rules, and `queue` the order. `engine_limit`, `thrashing` and `working_set` learn what the rules need.
"""
