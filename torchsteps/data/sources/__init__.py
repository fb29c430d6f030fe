"""The kinds of data, each with its way to begin a cycle and to get back into one."""
