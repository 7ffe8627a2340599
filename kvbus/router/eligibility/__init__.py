"""Works out which workers may take a request now. No I/O."""
