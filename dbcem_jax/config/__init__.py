"""Settings, their validation and the presets. Nothing here imports JAX."""
