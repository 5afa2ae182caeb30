"""The files of a run. Imports no algorithm."""
