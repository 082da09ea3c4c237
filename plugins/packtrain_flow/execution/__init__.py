"""The interface that a step type implements, and the services that a running step uses."""
