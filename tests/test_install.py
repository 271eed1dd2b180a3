"""What each package declares, and what its sdist and wheel hold. nox builds those in the folder QKIT_DIST."""

import os
import re
import subprocess
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
each_package = pytest.mark.parametrize("package", PACKAGES)


def project(package):
    return tomllib.loads((ROOT / "packages" / package / "pyproject.toml").read_text("utf-8"))["project"]


def sources(package):
    """The package's files that git does not ignore."""
    command, folder = ["git", "ls-files", "-z", "-co", "--exclude-standard"], ROOT / "packages" / package
    names = subprocess.check_output(command, cwd=folder, text=True).split("\0")
    return {name for name in names if (folder / name).is_file()}


def built(package, suffix):
    if not os.environ.get("QKIT_DIST"):
        pytest.skip("needs the files that nox builds")
    (path,) = Path(os.environ["QKIT_DIST"], package).glob(f"qkit_{package}-{project(package)['version']}*{suffix}")
    return path


@each_package
def test_the_changelogs_last_release_is_this_version(package):
    changelog = (ROOT / "packages" / package / "CHANGELOG.md").read_text("utf-8")
    assert re.search(r"^## (?!Unreleased)(.*)\n\n[^#\s]", changelog, re.MULTILINE)[1] == project(package)["version"]


@each_package
def test_requirements_admit_these_siblings_and_want_triton_on_linux_only(package):
    wanted = {each.name: each for each in map(Requirement, project(package)["dependencies"])}
    siblings = {f"qkit-{name}": name for name in PACKAGES if package == "modules" != name}
    assert {name for name in wanted if name.startswith("qkit")} == siblings.keys()
    assert all(project(name)["version"] in wanted[key].specifier for key, name in siblings.items())
    if not siblings:
        platforms = "linux", "darwin", "win32"
        assert [name for name in platforms if wanted["triton"].marker.evaluate({"sys_platform": name})] == ["linux"]


@each_package
def test_the_sdist_holds_the_sources_and_nothing_else(package):
    with tarfile.open(built(package, ".tar.gz")) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    assert held == sources(package) | {"PKG-INFO"}


@each_package
def test_the_wheel_holds_code_data_benchmarks_libraries_and_licence(package):
    name, files, path = f"qkit_{package}", sources(package), built(package, ".whl")
    info = f"{name}-{project(package)['version']}.dist-info"
    want = {f"{name}/py.typed", f"{name}/benchmarks/__init__.py"}
    want |= {file.removeprefix("src/") for file in files if file.startswith("src/")}
    want |= {f"{name}/{file}" for file in files if file.startswith("benchmarks/")}
    if native := "CMakeLists.txt" in files:
        builds = ["portable", "avx2", "avx512"] if path.stem.endswith("x86_64") else ["portable"]
        want |= {f"{name}/_cpu/lib{name}_{build}.so" for build in builds}
    with zipfile.ZipFile(path) as wheel:
        assert {file for file in wheel.namelist() if not file.startswith(info) and not file.endswith("/")} == want
        assert wheel.read(f"{info}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert "-py3-none-" in path.name
    assert path.stem.endswith("-any") != native
