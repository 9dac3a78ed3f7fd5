"""Engines that read a model server which is already running. They need a tokenizer, and no weights."""
