"""The one way to talk to an engine's HTTP server, for the router, the bridge and `kvbus doctor`.

`client` sends requests with each engine's key. `request_body` reads a request and words it for a worker, through the
plugin's dialect in `plugin_calls`. `tokenizer` gets its token ids, and `hand_off` splits it between two workers.
"""
