"""One module for each subcommand. Its `run` imports what is slow, so that help appears at once."""
