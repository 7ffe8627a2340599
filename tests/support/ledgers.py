"""A bridge's ledger for the model "m", with no engine around it."""

from kvbus.base.hashing import canonical_hash
from kvbus.plugin import Need
from kvbus.plugin.ledger import BridgeLedger
from support.models import apply_changes


def new_ledger(block_size=1):
    ledger = BridgeLedger(canonical_hash(), "m")
    ledger.group(0, block_size, Need.every_block())
    return ledger


def entries(ledger):
    ledger.native.flush()
    return apply_changes({}, *ledger.native.snapshot())
