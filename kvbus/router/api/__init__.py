"""The router's own routes, and the application that serves them and the proxy's."""
