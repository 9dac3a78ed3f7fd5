"""From a shard to token ids. It needs a tokenizer, and no weights."""
