"""The cases that `qkit bench` runs for qkit-routing. They ship in the wheel, and are not a public interface."""
