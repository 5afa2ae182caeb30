"""The algorithms. Each composes learners, search operators, collection and replay."""
