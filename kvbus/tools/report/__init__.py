"""`kvbus report`: gets the figures from routers, a file or the bus, and prints their summary."""
