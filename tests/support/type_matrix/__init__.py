"""The types, sources and destinations of the type matrix test."""
