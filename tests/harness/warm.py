"""Importing this loads what the first `enable()` would, so that no test's timeout pays for it."""

import dtensor_strided

with dtensor_strided.enable():
    pass
