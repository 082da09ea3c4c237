"""Control flow: the lifecycle of frames, containers, loops, handlers and child packages."""
