"""The messages between bridges and consumers, and their encoding. schemas/README.md specifies them."""
