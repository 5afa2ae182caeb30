"""Environments from other libraries, and from plain functions."""
