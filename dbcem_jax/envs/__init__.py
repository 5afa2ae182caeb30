"""Environments: the protocol, the MuJoCo tasks and their engines, and the adapters."""
