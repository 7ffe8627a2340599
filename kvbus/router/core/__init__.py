"""The router without its HTTP server. Start reading at `router.RouterCore`."""
