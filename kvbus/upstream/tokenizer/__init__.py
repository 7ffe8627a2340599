"""Gets the token ids that an engine will make of a request. Start reading at `tokenizer.Tokenizer`."""
