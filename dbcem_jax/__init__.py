"""Evolutionary reinforcement learning in pure JAX.

Names are imported on first use, so that importing the package starts nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
