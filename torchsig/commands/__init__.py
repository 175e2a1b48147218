"""The commands, which Python and the command line both call."""
