"""The DTensors that the package makes: roots, views, ties, and the record of their writes."""
