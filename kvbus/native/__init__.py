"""The C++ extension `_native`: the hash with token parsing, the ledger and the index."""
