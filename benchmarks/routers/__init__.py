"""kvbus and its peers, each before a fleet of Dynamo's mock engines. See docs/benchmarks.md."""
