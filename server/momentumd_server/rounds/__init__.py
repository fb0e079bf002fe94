"""Rounds over shards: one task decides who is in a round, and every task keeps a running mean."""
