"""The consumer: it follows the bridges' stream, and answers which workers hold a prompt.

`follower` keeps a `replica` of each worker's entries, `view` answers queries from those entries, and `index`
adds the thread that reads the bus.
"""
