"""The client. Start reading at `pool.HttpClient`."""
