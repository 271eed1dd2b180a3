"""The cases that `qkit bench` runs for qkit-layouts. They ship in the wheel, and are not a public interface."""
