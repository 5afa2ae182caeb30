"""One update of one actor-critic pair. A population is `vmap` of it."""
