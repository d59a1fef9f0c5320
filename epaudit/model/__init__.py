"""Models and their values: loading, making inputs, editing graphs. Nothing here runs one."""
