"""Reads run directories: scores, statistics, plots, video and export."""
