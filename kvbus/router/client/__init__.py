"""The router's HTTP/1.1 client for engines. Start reading at `pool.EngineClient`.

A general client wakes a task for each chunk of a response, which would be most of what a proxy costs. This
one hands each chunk to a callback from the event loop's read. httptools parses the HTTP.
"""
