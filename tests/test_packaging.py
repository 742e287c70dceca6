"""The package installs whole, and works away from the checkout."""

import ast
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
WHERE_IT_IS = """
import dtensor_strided.sharding.layout
print(dtensor_strided.__file__)
print(dtensor_strided.sharding.layout.__file__)
"""


def run(*command, cwd, **env):
    # GIT_DIR and its kin, set inside a git hook, would point git at the real repository.
    env = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")} | env
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*args, cwd):
    run(sys.executable, "-m", "pip", *args, *OFFLINE, cwd=cwd)


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that a build leaves nothing in it."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "venv")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter)


def wheel(source):
    pip("wheel", "--wheel-dir=dist", ".", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def sdist(source):
    run(
        sys.executable, "-c", "import setuptools.build_meta as b; b.build_sdist('dist')", cwd=source
    )
    (built,) = source.glob("dist/*.tar.gz")
    return built


def git_url(source):
    settings = ["user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(part for setting in settings for part in ("-c", setting))]
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--message=Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


def clone_without_links(source):
    """Git writes a link as a file that holds its target, where it may not make links."""
    run("git", "clone", "-c", "core.symlinks=false", git_url(source)[4:], "clone", cwd=source)
    assert (source / "clone/dtensor_strided/sharding").is_file()
    return source / "clone"


def zip_archive(source):
    git_url(source)
    run("git", "archive", "--prefix=project/", "--output=project.zip", "HEAD", cwd=source)
    return source / "project.zip"


@pytest.mark.parametrize(
    "package",
    [zip_archive]
    + [
        pytest.param(way, marks=pytest.mark.slow)
        for way in (wheel, sdist, git_url, clone_without_links)
    ],
)
def test_installs_and_imports_outside_the_checkout(package, source, tmp_path):
    site = tmp_path / "site"
    pip("install", f"--target={site}", package(source), cwd=tmp_path)
    shutil.rmtree(source)

    installed = site / "dtensor_strided"
    (metadata,) = site.glob("*.dist-info")
    assert set(site.iterdir()) == {installed, metadata}
    assert (installed / "py.typed").is_file()
    assert modules_in(installed) == modules_in(ROOT / "dtensor_strided")
    assert importlib.metadata.Distribution.at(metadata).requires == ["torch>=2.13"]

    # Many training repos have a module of this name.
    (tmp_path / "sharding.py").write_text("raise ImportError('the wrong sharding')")
    found = run(sys.executable, "-c", WHERE_IT_IS, cwd=tmp_path, PYTHONPATH=str(site))
    assert found.splitlines() == [f"{installed}/__init__.py", f"{installed}/sharding/layout.py"]


def modules_in(package):
    return {
        Path(folder, name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if name.endswith(".py")
    }


def test_sharding_imports_only_the_standard_library():
    modules = modules_in(ROOT / "sharding")
    assert modules
    foreign = {
        (str(module), name)
        for module in modules
        for name in imports_that_leave_sharding(module)
        if name.partition(".")[0] not in sys.stdlib_module_names
    }
    assert not foreign


def imports_that_leave_sharding(module):
    for node in ast.walk(ast.parse((ROOT / "sharding" / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not 0 < node.level <= len(module.parts):
            yield "." * node.level + (node.module or "")
