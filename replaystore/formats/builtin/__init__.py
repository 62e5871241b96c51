"""One module or subpackage for each format, with its detection, reader and writer. `registry` lists them."""
