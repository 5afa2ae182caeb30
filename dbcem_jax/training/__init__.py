"""The host loop: devices, evaluation, checkpoints, progress and signals."""
