"""The variables, parameters and connections that are visible in a frame."""
