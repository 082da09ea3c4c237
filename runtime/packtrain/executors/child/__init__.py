"""The code that runs in a child process, and the fork server that creates one."""
