"""Whole transformers models: calibration, the pipeline, checkpoints and evaluation."""
