"""The front end that forwards clients' requests to the workers."""
