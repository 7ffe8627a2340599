"""The steps that the director takes a request through. None of them imports another."""
