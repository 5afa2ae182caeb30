"""Collects experience from environments, and stores it for replay."""
