"""Random programs of views, writes and reads, run on a DTensor and on a plain tensor."""
