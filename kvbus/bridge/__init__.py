"""The bridge, which turns engines' native KV events into the canonical stream.

`daemon` runs it. `fleet` decides which engines to follow, and there is an `instance` for each of them. An
instance asks its engine about itself (`engine_discovery`), and opens a reader from `sources` for each of
its event sources. The readers drive the state machines in `logic`: a feed decodes each message, a sequencer
orders the batches, a worker applies them to its ledger, and the publisher sends the changes to the bus.
"""
