"""One module per library. Each runs in its own process and interpreter, started by `launch`."""
