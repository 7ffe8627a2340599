"""The front end that forwards OpenAI requests to the workers."""
