"""Lists the packages. Everything else is in pyproject.toml.

sharding/ installs as dtensor_strided.sharding. A checkout reaches it through a symbolic link, which
zip archives and most clones on Windows do not keep, so the build must not follow that link.
"""

from setuptools import find_packages, setup

own = find_packages(include=["dtensor_strided*"], exclude=["dtensor_strided.sharding*"])
sharding = [f"dtensor_strided.{name}" for name in find_packages(include=["sharding*"])]

setup(packages=own + sharding, package_dir={"dtensor_strided.sharding": "sharding"})
