"""Metrics, thresholds, plots and output files of detections."""
