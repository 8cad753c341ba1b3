"""The releases of other libraries that are supported. setup.py reads its extras from here."""

import importlib.metadata


# The quick tests of each integration pass on the oldest.
SUPPORTED = {
    "accelerate": ">=1.3,<2",
    "lightning": ">=2.4,<3",
    "peft": ">=0.18,<1",
    "pytorch_lightning": ">=2.4,<3",
    "transformers": ">=5.2,<6",
    "trl": ">=1.17.1,<2",
}


def requirement(package: str) -> str:
    return package.replace("_", "-") + SUPPORTED.get(package, "")


def check_version(package: str, error: type[Exception] = ImportError) -> None:
    if package not in SUPPORTED:
        return
    from packaging.specifiers import SpecifierSet  # Each of them requires it.

    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # A source tree states none.
        return
    if not SpecifierSet(SUPPORTED[package]).contains(version, prereleases=True):
        raise error(
            f"torch-knapsack does not support {package} {version}: "
            f'run `pip install "{requirement(package)}"`'
        )


def check_libraries_of(*objects: object) -> None:
    """Those that define their classes. One that is only installed does not matter."""
    modules = (kind.__module__ for x in objects for kind in type(x).__mro__)
    for package in dict.fromkeys(module.partition(".")[0] for module in modules):
        check_version(package)
