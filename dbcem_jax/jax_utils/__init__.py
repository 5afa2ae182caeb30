"""Helpers over JAX that know nothing of reinforcement learning."""
