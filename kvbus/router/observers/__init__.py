"""Each of these learns something from the records of ended requests."""
