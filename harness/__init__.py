"""tuneharness. `harness.api` is the only module that outside code should import."""

__version__ = "0.1.0"
