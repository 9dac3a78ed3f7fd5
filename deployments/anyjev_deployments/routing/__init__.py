"""The router's logic: plain asyncio over a shard reader and a store."""
