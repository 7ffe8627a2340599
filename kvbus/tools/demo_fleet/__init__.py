"""`kvbus demo --fleet`: a real router, between simulated engines and made-up agents."""
