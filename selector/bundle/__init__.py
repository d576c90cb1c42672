"""The bundle: one file with the models, measurements and rules of some devices."""
