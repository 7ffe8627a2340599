"""The OpenAI proxy."""
