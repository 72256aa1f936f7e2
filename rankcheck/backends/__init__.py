"""Adapters: each translates one library's calls for the engine."""
