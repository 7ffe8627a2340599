"""Makes a release's data files. It must run in that release's environment: see `make record-release`."""
