"""`nox` runs every check. `nox --list` shows the sessions; arguments after `--` go to pytest."""

import atexit
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

# Without it, every process that a test starts spends most of its time compiling torch and transformers.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}
# qkit-modules needs the others, and comes last so that transformers is installed, and compiled, once.
PARTS = sorted(path.parent.name for path in Path("packages").glob("*/pyproject.toml") if path.parent.name != "modules")
PACKAGES = [*PARTS, "modules"]
NATIVE = [name for name in PACKAGES if Path("packages", name, "CMakeLists.txt").exists()]
QUICK = "not slow and not peer"
BITSANDBYTES = "bitsandbytes==0.50.2"
VLLM = "vllm==0.36.0"
GPU_ONLY = r"(?i)torchcodec|torchaudio|pynvvideo|flashinfer|tilelang|nvidia-|fastsafe|instantt|quack|tokenspeed|humming"
# The test sessions take turns in one environment, so that torch's bytecode is compiled once.
TESTS = Path(".nox/tests").resolve()
OFFLINE = "--no-index", "--no-build-isolation", "--no-deps"
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
WHEELS = Path(".nox/dist").resolve()
BUILT: dict[str, Path] = {}
BACKGROUND: dict[str, subprocess.Popen] = {}
IN_PARALLEL = "-n", "auto", "--maxprocesses=8", "--dist=worksteal"  # Triton's interpreter uses one core
# Without the last, each process that calls torch.compile first builds and loads a test program per instruction set.
ON_CPU = {"QKIT_TEST_DEVICE": "cpu", "OMP_WAIT_POLICY": "PASSIVE", "TORCHINDUCTOR_VEC_ISA_OK": "1"}


def sync(session: nox.Session, *selection: str) -> None:
    """Installs exactly `selection` from the lock file."""
    if session.venv_backend == "none":
        return
    home = {"UV_PROJECT_ENVIRONMENT": session.virtualenv.location, "VIRTUAL_ENV": None}
    python = f"--python={sys._base_executable}"
    session.run_install("uv", "sync", "--locked", "--quiet", "--no-default-groups", python, *selection, env=home)


def install(session: nox.Session, *arguments: str | Path, **env: str) -> None:
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "--no-deps", *arguments, env=env)


def wheel(session: nox.Session, package: str) -> Path:
    """Built from the package's sdist, once a run."""
    if package not in BUILT:
        shutil.rmtree(folder := WHEELS / package, ignore_errors=True)
        session.run("uv", "build", f"--package=qkit-{package}", f"--out-dir={folder}", silent=True)
        BUILT[package] = next(folder.glob("*.whl"))
    return BUILT[package]


def wheels(session: nox.Session, *packages: str) -> list[Path]:
    """Those of the packages, and of the siblings that they depend on."""
    return [wheel(session, name) for name in (PACKAGES if "modules" in packages else packages)]


def install_dependencies(session: nox.Session, *packages: str) -> None:
    """What the packages and their tests need, and nothing else."""
    selection = (f"--package=qkit-{name}" for name in packages)
    needs, tools = (Path(session.create_tmp(), name) for name in ("needs.txt", "tools.txt"))
    export = "uv", "export", "--locked", "--quiet", "--no-default-groups", "--no-emit-workspace"
    extras = ["--all-extras", "--no-extra=tasks"] * ("modules" in packages)
    session.run_install(*export, *extras, *selection, f"--output-file={needs}")
    session.run_install(*export, "--only-group=test", f"--output-file={tools}")
    session.run_install("uv", "venv", "--quiet", "--allow-existing", f"--python={sys._base_executable}", TESTS)
    session.run_install("uv", "pip", "sync", "--quiet", f"--python={TESTS}", needs, tools)


def install_for_tests(session: nox.Session, *packages: str) -> None:
    """The packages' wheels and what they depend on, and none of their siblings."""
    if session.venv_backend == "none":  # no network: use the dependencies that are there, and build from the checkout
        site = Path(".nox/site").resolve()
        offline = *OFFLINE, "--quiet", "--upgrade", f"--target={site}"
        session.run_install(
            sys.executable, "-m", "pip", "install", *offline, *(f"packages/{name}" for name in PACKAGES)
        )
        session.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        return
    install_dependencies(session, *packages)
    install(session, *wheels(session, *packages))


def python_in(home: Path) -> str | None:
    return shutil.which("python", path=home / SCRIPTS)


def pytest(session: nox.Session, *arguments: str, home: Path = TESTS, **env: str) -> None:
    python = sys.executable if session.venv_backend == "none" else python_in(home)
    session.run(python, "-m", "pytest", "-q", *arguments, *session.posargs, env=env | CACHE_BYTECODE, external=True)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    sync(session, "--only-group=lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, on the source. It takes the moments when the tests leave a core idle, and `types_result` reports."""
    sync(session, "--no-install-workspace", "--group=types")
    mypy = "mypy" if session.venv_backend == "none" else Path(session.bin, "mypy")
    politely = ["nice", "-n19"] if shutil.which("nice") else []
    BACKGROUND["mypy"] = subprocess.Popen([*politely, mypy], stdout=subprocess.PIPE, text=True)
    atexit.register(BACKGROUND["mypy"].kill)
    session.notify("types_result")


@nox.session(default=False, requires=["types"], venv_backend="none")
def types_result(session: nox.Session) -> None:
    """Waits for the mypy that `types` started."""
    print(BACKGROUND["mypy"].communicate()[0], end="", flush=True)
    if BACKGROUND["mypy"].returncode:
        session.error("mypy failed")


@nox.session(default=False)
@nox.parametrize("package", NATIVE, ids=NATIVE)
def sanitize(session: nox.Session, package: str) -> None:
    """A package's C++, in each build that this processor runs, under the address and undefined-behaviour sanitizers."""
    if sys.platform != "linux" or not shutil.which("g++"):
        session.skip("needs Linux and g++")
    site = Path(session.create_tmp(), "site").resolve()
    shutil.rmtree(site, ignore_errors=True)
    build = f"--target={site}", "-Ccmake.define.QKIT_SANITIZE=ON", f"packages/{package}"
    if session.venv_backend == "none":
        session.run(sys.executable, "-m", "pip", "install", *OFFLINE, *build, env={"CXX": "g++"})
    else:
        install_dependencies(session, package)
        if package == "modules":
            install(session, *(wheel(session, name) for name in PARTS))
        install(session, "--reinstall", *build, CXX="g++")
    if not any(b"__asan_init" in path.read_bytes() for path in site.glob(f"qkit_{package}/_cpu/*.so")):
        session.error("the libraries were built without the sanitizers")
    # Python was not linked with the sanitizer, so it must be loaded first; and it hooks exceptions in libstdc++.
    runtimes = (
        session.run("g++", f"-print-file-name={name}", external=True, silent=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    env = {"LD_PRELOAD": " ".join(str(path).strip() for path in runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    chosen = "-m", QUICK, "-k", "portable or avx", "--capture=sys"  # a report must get out before the abort
    tests = f"packages/{package}/tests" + "/test_native.py" * (package == "modules")
    pytest(session, tests, *chosen, PYTHONPATH=str(site), QKIT_TEST_DEVICE="cpu", **env)


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def cpu(session: nox.Session, package: str) -> None:
    """One package alone: its references, its C++ kernels, and its Triton kernels in the interpreter."""
    install_for_tests(session, package)
    path = os.pathsep.join(filter(None, [str(Path(".ci").resolve()), session.env.get("PYTHONPATH")]))
    chosen = f"packages/{package}/tests", "-m", QUICK
    pytest(session, *chosen, *IN_PARALLEL, "-p", "faster_tests", PYTHONPATH=path, **ON_CPU)


def skip_without_gpu(session: nox.Session) -> None:
    listed = shutil.which("nvidia-smi") and session.run(
        "nvidia-smi", "--list-gpus", external=True, silent=True, success_codes=range(256)
    )
    if not str(listed).startswith("GPU "):
        session.skip("nvidia-smi finds no NVIDIA GPU on this machine")


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def gpu(session: nox.Session, package: str) -> None:
    """One package alone, on the GPU. With QKIT_CARD=sm_86, say, it runs under that card's description."""
    skip_without_gpu(session)
    install_for_tests(session, package)
    pytest(session, f"packages/{package}/tests", "-m", QUICK, QKIT_TEST_DEVICE="cuda")


@nox.session
def bitsandbytes(session: nox.Session) -> None:
    """qkit-blockwise beside bitsandbytes itself."""
    install_for_tests(session, "blockwise")
    install(session, BITSANDBYTES)
    pytest(session, "packages/blockwise/tests", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def neon(session: nox.Session) -> None:
    """The byte-sum products for Arm, under qemu. It needs Debian's g++-aarch64-linux-gnu and qemu-user."""
    install_for_tests(session, "codebooks")
    pytest(session, "packages/codebooks/tests/test_product.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def mistral_common(session: nox.Session) -> None:
    """A model whose tokenizer is mistral-common's, which holds numpy back and so is not in the lock file."""
    install_for_tests(session, "modules")
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "mistral-common[image]==1.13.1")
    pytest(session, "packages/modules/tests/test_peer.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def writers(session: nox.Session) -> None:
    """GPTQ, AWQ, FP8 and compressed-tensors, from their own writers. Those ask in vain for an older torch."""
    install_for_tests(session, "modules")
    needs = "datasets", "loguru", "nvidia-ml-py", "pillow", "py-cpuinfo", "pydantic", "requests"
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", *needs)
    install(session, "auto-round==0.16.1", "llmcompressor==0.15.0", "compressed-tensors==0.20.1")
    pytest(session, "packages/modules/tests/test_writers.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def gptqmodel(session: nox.Session) -> None:
    """The EXL3 files that qkit writes, in GPTQModel's PyTorch decoder."""
    install_for_tests(session, "modules")
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "gptqmodel==7.7.0")
    pytest(session, "packages/modules/tests/test_gptqmodel.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def trl(session: nox.Session) -> None:
    """TRL's trainer on a packed head. TRL brings datasets and pandas, and so is not in the lock file."""
    install_for_tests(session, "modules")
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "trl==1.20.0")
    pytest(session, "packages/modules/tests/test_trl.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def vllm(session: nox.Session) -> None:
    """The real vLLM on a CPU. It pins another torch, so it has an environment of its own, of 6.5 GB."""
    home, needs = (Path(session.create_tmp(), name).resolve() for name in ("env", "needs.txt"))
    into = "uv", "pip", "install", "--quiet", f"--python={home}"
    session.run("uv", "venv", "--quiet", "--allow-existing", f"--python={sys._base_executable}", home)
    session.run(*into, "--no-deps", VLLM)
    (metadata,) = home.glob("lib/*/site-packages/vllm-*.dist-info")
    listed = importlib.metadata.Distribution.at(metadata).requires or ()
    needs.write_text("\n".join(line for line in listed if "extra ==" not in line and not re.match(GPU_ONLY, line)))
    session.run(
        *into,
        f"--requirements={needs}",
        "--group=test",
        "--reinstall-package=qkit-modules",
        *wheels(session, "modules"),
    )
    pytest(session, "packages/modules/tests/test_vllm.py", "-m", "peer", home=home, QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def harness(session: nox.Session) -> None:
    """`qkit eval --tasks`. lm-evaluation-harness brings datasets and pandas, and so is not among the other tests."""
    install_for_tests(session, "modules")
    session.run_install("uv", "pip", "install", "--quiet", f"--python={TESTS}", "lm-eval==0.4.13")
    pytest(session, "packages/modules/tests/test_harness.py", "-m", "peer", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def triton_kernels(session: nox.Session) -> None:
    """qkit-layouts and qkit-routing beside triton_kernels 3.5.1, on a Hopper GPU and the Triton that it needs."""
    skip_without_gpu(session)
    home, peer = (Path(session.create_tmp(), name).resolve() for name in ("env", "peer"))
    for package in "layouts", "routing":
        if session.venv_backend == "none":  # the peer must be on PYTHONPATH
            install_for_tests(session, package)
        else:
            fresh_install(session, home, package, oldest_versions(package))
            download = "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={peer}"
            session.run(python_in(home), "-m", *download, "vllm==0.35.0", external=True)  # PyPI has no other copy
            with zipfile.ZipFile(next(peer.glob("vllm*.whl"))) as vllm:
                vllm.extractall(peer, [name for name in vllm.namelist() if "third_party/triton_kernels/" in name])
            session.env["PYTHONPATH"] = str(peer / "vllm/third_party")
        pytest(session, f"packages/{package}/tests", "-m", "peer", home=home, QKIT_TEST_DEVICE="cuda")


@nox.session(default=False)
def cards(session: nox.Session) -> None:
    """Compiles every plan that real shapes choose, for every card. It needs no GPU, and about an hour of one core."""
    install_for_tests(session, *PACKAGES)
    pytest(session, "tests/test_cards.py", "-m", "slow", *IN_PARALLEL)


@nox.session(default=False, venv_backend="none")
def runtime(session: nox.Session) -> None:
    """Copies qkit-codebooks' `_runtime` into the other packages, and qkit-layouts' `ring` into qkit-blockwise."""
    source, *copies = (Path("packages", name, "src", f"qkit_{name}", "_runtime") for name in ("codebooks", *PACKAGES))
    for copy in set(copies) - {source}:
        shutil.rmtree(copy)
        shutil.copytree(source, copy)
    source, copy = (
        Path("packages", name, "src", f"qkit_{name}", "_gpu/cuda/ring") for name in ("layouts", "blockwise")
    )
    shutil.rmtree(copy)
    shutil.copytree(source, copy)


@nox.session(default=False)
def figures(session: nox.Session) -> None:
    """Remakes the docs' tables and plots from the measurements in docs/figures."""
    install_for_tests(session, *PACKAGES)
    session.run(python_in(TESTS) or sys.executable, "docs/figures/make.py", external=True)


@nox.session
def cross(session: nox.Session) -> None:
    """What spans packages: the layering, the public surface, every card's builds, the docs' examples and the wheels."""
    install_for_tests(session, *PACKAGES)
    pytest(session, "tests", "-m", QUICK, *IN_PARALLEL, QKIT_DIST=str(WHEELS) if BUILT else "", **ON_CPU)


@nox.session(default=False)
def models(session: nox.Session) -> None:
    """The main job, and bitsandbytes' checkpoints, on a real model from the Hugging Face Hub. Takes minutes."""
    install_for_tests(session, *PACKAGES)
    install(session, BITSANDBYTES)
    pytest(session, "tests", "-m", "slow and not install", "--ignore=tests/test_cards.py")


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """qkit-blockwise on tensors of 2^31 elements, in 14 GB of memory, and on a model from the Hub; the longest jobs."""
    install_for_tests(session, *PACKAGES)
    pytest(session, "packages/blockwise/tests", "-m", "slow", QKIT_TEST_DEVICE="cpu")
    pytest(session, "packages/modules/tests", "-m", "slow", "--ignore-glob=*/test_soak.py", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False)
def soak(session: nox.Session) -> None:
    """`qkit serve` under thousands of mixed requests, some malformed and some abandoned."""
    install_for_tests(session, "modules")
    pytest(session, "packages/modules/tests/test_soak.py", "-m", "slow", QKIT_TEST_DEVICE="cpu")


@nox.session(default=False, name="install")
def install_routes(session: nox.Session) -> None:
    """The main job after each way of installing the last commit, without a compiler and without triton too."""
    install_dependencies(session, *PACKAGES)
    install(session, "pip")
    wheels(session, *PACKAGES)
    pytest(session, "tests/test_install_routes.py", "-m", "install", QKIT_DIST=str(WHEELS))


def oldest_versions(package: str) -> list[str]:
    """The least torch, triton and transformers that the package declares."""
    declared = Path("packages", package, "pyproject.toml").read_text("utf-8")
    floors = re.findall(r'"(torch|triton|transformers)>=([\d.]+)', declared)
    return [*(f"{name}=={version}" for name, version in floors), "numpy<2.4"]  # for Triton 3.6's interpreter


def fresh_install(session: nox.Session, home: Path, package: str, pins: list[str]) -> None:
    """The package's wheel, by plain pip, beside the newest dependencies that `pins` allow."""
    *siblings, own = wheels(session, package)
    wanted = *siblings, f"{own}[lora,plots,serve,vision]" if package == "modules" else own, *pins
    names = [f"qkit-{path.parent.name}" for path in (*siblings, own)]
    session.run("uv", "venv", "--quiet", "--clear", f"--python={sys._base_executable}", home)
    # uv fetches the dependencies, since it links them from its cache where pip would copy gigabytes.
    session.run("uv", "pip", "install", "--quiet", f"--python={home}", "--group=test", "pip", *wanted)
    session.run("uv", "pip", "uninstall", "--quiet", f"--python={home}", *names)
    session.run(python_in(home), "-m", "pip", "install", "--quiet", *wanted, external=True)
    listed = session.run("uv", "pip", "freeze", "--quiet", f"--python={home}", silent=True)
    session.log(" ".join(re.findall(r"^(?:torch|triton|numpy|transformers)==.*", listed, re.MULTILINE)))


@nox.session(default=False)
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def release(session: nox.Session, package: str) -> None:
    """Builds one package, tests it on the oldest and the newest torch, and only then puts it in dist/PACKAGE."""
    shutil.rmtree(checked := Path("dist", package), ignore_errors=True)
    sync(session, "--only-group=release")
    folder = wheel(session, package).parent
    (sdist,) = folder.glob("*.tar.gz")
    if os.environ.get("QKIT_MANYLINUX") and package in NATIVE:
        BUILT.pop(package).unlink()
        session.run("cibuildwheel", f"--output-dir={folder}", sdist)
        (BUILT[package],) = folder.glob("*.whl")
    session.run("twine", "check", "--strict", sdist, BUILT[package])
    session.run("pytest", "-q", "tests/test_install.py", "-k", package, env={"QKIT_DIST": str(WHEELS)})

    home = Path(session.create_tmp(), "env").resolve()
    for pins in oldest_versions(package), []:
        fresh_install(session, home, package, pins)
        with tempfile.TemporaryDirectory() as outside:
            shutil.unpack_archive(sdist, outside)
            (unpacked,) = Path(outside).iterdir()
            settings = shutil.copy("pyproject.toml", outside)  # pytest's markers, and the warnings that are errors
            with session.chdir(unpacked):
                pytest(session, "tests", "-c", settings, "-m", QUICK, *IN_PARALLEL, home=home, **ON_CPU)
    shutil.rmtree(home)
    checked.mkdir(parents=True)
    for path in sdist, BUILT[package]:
        session.log(f"ready: {shutil.copy(path, checked)}")
