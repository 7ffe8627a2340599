"""The path of an event, from an engine's message to the stream. It does no I/O, and is given the time.

A `Feed` decodes each message, a `Sequencer` puts the batches in order, a `BridgeWorker` applies them to its
ledger, and the `Publisher` sends the changes to the bus.
"""
