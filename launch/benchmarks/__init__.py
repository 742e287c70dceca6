"""One module for each benchmark, whose `run(options)` returns Markdown, and their instruments."""
