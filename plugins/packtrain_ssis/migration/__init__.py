"""The implementation of `packtrain ssis assess`, `try` and `convert`."""
