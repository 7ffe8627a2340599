"""What the router knows about its workers, and how that is kept up to date."""
