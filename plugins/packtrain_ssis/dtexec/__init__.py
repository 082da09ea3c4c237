"""The `packtrain dtexec` command, a replacement for SSIS's dtexec in existing job scripts."""
