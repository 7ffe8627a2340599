"""The read path: `follower` keeps a `replica` of each worker, `view` answers, and `index` adds the I/O."""
