"""Who holds which elements, what a request needs, and the program that moves them."""
