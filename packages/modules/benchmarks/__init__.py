"""The cases that `qkit bench` runs for qkit-modules. They ship in the wheel, and are not a public interface."""
