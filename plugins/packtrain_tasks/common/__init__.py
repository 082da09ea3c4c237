"""Path, setting, text and progress handling that several task types share."""
