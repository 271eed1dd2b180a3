"""The cases that `qkit bench` runs for qkit-blockwise. They ship in the wheel, and are not a public interface."""
