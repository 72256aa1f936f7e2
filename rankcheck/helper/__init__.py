"""The small backend that carries fingerprints: all-gather, messages and liveness. It needs no Gloo."""
