"""The part of the tap that serves bridges on a socket of its own, with no flag and with a snapshot.

hooks.py        attaches it to SGLang's classes
rank.py         one rank's tap: what it publishes and when, and how it switches itself off
tree_events.py  reads the radix tree's stores and removals, from either tree core
page_hashes.py  gives pages hashes that differ for each `extra_key`
journal.py      the tap's own record of the tree, from which snapshots are made
compaction.py   shrinks that record to what the tree still holds
messages.py     what is sent, which the bridge's half of the plugin decodes
"""
