"""The tokens that a model is calibrated on, and the statistics that they give."""
