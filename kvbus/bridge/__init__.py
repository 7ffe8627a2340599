"""The write path: `sources` feed a `sequencer` and a `worker` for each rank; `publisher` sends it on."""
