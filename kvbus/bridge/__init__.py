"""The bridge, which turns engines' native KV events into the canonical stream.

`daemon` runs it. `fleet` decides which engines to follow, and `engines` looks after each of them, with a reader
from `sources` for each of its event sources. The readers drive the state machines in `events`. `checkpoints`
carries their state across a restart of the bridge, and `late_start` recovers what was cached before it started.
`responder` takes the requests that come over the bus, and `commands` carries out the resets and drains among them.
"""
