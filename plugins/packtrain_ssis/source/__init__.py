"""Reads the files of an SSIS project and parses their XML."""
