"""The `rankcheck` command."""
