"""The command line. Each command is one typed function, in the module of its name, and can be imported."""
