"""`nox` runs every check. `nox --list` shows the sessions; arguments after `--` go to pytest."""

import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

# Without it, every process that a test starts spends most of its time compiling torch and transformers.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}
PACKAGES = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml"))
# The test sessions take turns in one environment, so that torch's bytecode is compiled once.
TESTS = Path(".nox/tests").resolve()
OFFLINE = "--no-index", "--no-build-isolation", "--no-deps"
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
BUILT: dict[str, Path] = {}


def sync(session: nox.Session, *selection: str, into: Path | None = None) -> None:
    """Installs exactly `selection` from the lock file."""
    if session.venv_backend == "none":
        return
    home = {"UV_PROJECT_ENVIRONMENT": str(into or session.virtualenv.location), "VIRTUAL_ENV": None}
    python = f"--python={sys._base_executable}"
    session.run_install("uv", "sync", "--locked", "--quiet", "--no-default-groups", python, *selection, env=home)


def install(session: nox.Session, *arguments: str | Path, **env: str) -> None:
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "--no-deps", *arguments, env=env)


def wheel(session: nox.Session, package: str) -> Path:
    """Built from the package's sdist, once a run."""
    if package not in BUILT:
        shutil.rmtree(folder := Path(".nox/dist", package), ignore_errors=True)
        session.run("uv", "build", f"--package=qkit-{package}", f"--out-dir={folder}", silent=True)
        BUILT[package] = next(folder.glob("*.whl"))
    return BUILT[package]


def install_dependencies(session: nox.Session, *packages: str) -> None:
    """What the packages and their tests need, and nothing else."""
    selection = (f"--package=qkit-{name}" for name in packages)
    sync(session, "--no-install-workspace", "--all-extras", *selection, into=TESTS)
    sync(session, "--inexact", "--only-group=test", into=TESTS)


def install_for_tests(session: nox.Session, *packages: str) -> None:
    """The packages' wheels and what they depend on, and none of their siblings."""
    if session.venv_backend == "none":  # no network: use the dependencies that are there, and build from the checkout
        site = Path(".nox/site").resolve()
        offline = *OFFLINE, "--quiet", "--upgrade", f"--target={site}"
        session.run_install(
            sys.executable, "-m", "pip", "install", *offline, *(f"packages/{name}" for name in PACKAGES)
        )
        session.env["PYTHONPATH"] = str(site)
        return
    install_dependencies(session, *packages)
    install(session, *(wheel(session, name) for name in (PACKAGES if "modules" in packages else packages)))


def pytest(session: nox.Session, *arguments: str, **env: str) -> None:
    python = sys.executable if session.venv_backend == "none" else shutil.which("python", path=TESTS / SCRIPTS)
    session.run(python, "-m", "pytest", "-q", *arguments, *session.posargs, env=env | CACHE_BYTECODE, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    sync(session, "--only-group=lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, on the source."""
    sync(session, "--no-install-workspace", "--group=types")
    session.run("mypy")


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def cpu(session: nox.Session, package: str) -> None:
    """One package alone: references, C++ kernels, Triton in its interpreter, and GPU builds for sm_80 and sm_90."""
    install_for_tests(session, package)
    workers = "-n", "auto", "--maxprocesses=8", "--dist=worksteal"  # Triton's interpreter uses one core
    pytest(
        session,
        f"packages/{package}/tests",
        "-m",
        "not slow",
        *workers,
        QKIT_TEST_DEVICE="cpu",
        OMP_WAIT_POLICY="PASSIVE",
    )


@nox.session
def sanitize(session: nox.Session) -> None:
    """qkit-blockwise's C++, in each build this processor runs, under the address and undefined-behaviour sanitizers."""
    if sys.platform != "linux" or not shutil.which("g++"):
        session.skip("needs Linux and g++")
    site = Path(session.create_tmp(), "site").resolve()
    shutil.rmtree(site, ignore_errors=True)
    build = f"--target={site}", "-Ccmake.define.QKIT_SANITIZE=ON", "packages/blockwise"
    if session.venv_backend == "none":
        session.run(sys.executable, "-m", "pip", "install", *OFFLINE, *build, env={"CXX": "g++"})
    else:
        install_dependencies(session, "blockwise")
        install(session, "--reinstall", *build, CXX="g++")
    if not any(b"__asan_init" in path.read_bytes() for path in site.glob("qkit_blockwise/_cpu/*.so")):
        session.error("the libraries were built without the sanitizers")
    # Python was not linked with the sanitizer, so it must be loaded first; and it hooks exceptions in libstdc++.
    runtimes = (
        session.run("g++", f"-print-file-name={name}", external=True, silent=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    env = {"LD_PRELOAD": " ".join(str(path).strip() for path in runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = "-m", "not slow", "-k", "portable or avx", "--capture=sys"  # a report must get out before the abort
    pytest(session, "packages/blockwise/tests", *chosen, PYTHONPATH=str(site), QKIT_TEST_DEVICE="cpu", **env)


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def gpu(session: nox.Session, package: str) -> None:
    """One package alone, on the GPU."""
    listed = shutil.which("nvidia-smi") and session.run(
        "nvidia-smi", "--list-gpus", external=True, silent=True, success_codes=range(256)
    )
    if not str(listed).startswith("GPU "):
        session.skip("nvidia-smi finds no NVIDIA GPU on this machine")
    install_for_tests(session, package)
    pytest(session, f"packages/{package}/tests", "-m", "not slow", QKIT_TEST_DEVICE="cuda")


@nox.session
def cross(session: nox.Session) -> None:
    """What spans packages: the layering, and the examples in the docs."""
    install_for_tests(session, *PACKAGES)
    pytest(session, "tests", "-m", "not slow")


@nox.session(default=False)
def models(session: nox.Session) -> None:
    """The main job, and bitsandbytes' checkpoints, on a real model from the Hugging Face Hub. Takes minutes."""
    install_for_tests(session, *PACKAGES)
    install(session, "bitsandbytes==0.50.2")
    pytest(session, "tests", "-m", "slow")


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """qkit-blockwise on tensors of 2^31 elements, in 14 GB of memory, and fine-tuning a model from the Hub."""
    install_for_tests(session, *PACKAGES)
    pytest(session, "packages/blockwise/tests", "-m", "slow", QKIT_TEST_DEVICE="cpu")
