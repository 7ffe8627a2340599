"""Shows the stream to people: `kvbus top` and `kvbus tail`. It keeps no index, and needs no secret."""
