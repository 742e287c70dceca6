"""The ops that the package serves, one family a file. `table` lists them."""
