"""Each way of installing qkit gives a command that does the main job, and asks no index for a qkit name.

`nox -s install` runs these in an environment that has qkit's dependencies and not qkit. The wheels are those of the
working tree, and the other routes take the last commit. The only index is an empty one that records what it is asked.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.install,
    pytest.mark.skipif(not os.environ.get("QKIT_DIST"), reason="changes its environment, so only nox runs it"),
]

ROOT = Path(__file__).parent.parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
NAMES = [f"qkit-{name}" for name in ("workspace", *PACKAGES)]
PIP = sys.executable, "-m", "pip"
UV = os.environ.get("UV", "uv")  # `uv run` sets it, and need not itself be on the path
INSTALL = {"pip": (*PIP, "install"), "uv": (UV, "pip", "install", f"--python={sys.executable}")}
QKIT = Path(sys.executable).with_name("qkit")

# What an operation on an H100 looks up first, twice over, in each package.
CHOOSE_GPU_KERNELS = """
import importlib, warnings, torch
warnings.simplefilter("always")
for name in "blockwise._ops", "codebooks._ops", "layouts._ops", "routing._ops", "modules.decoding.ops":
    cards = importlib.import_module(f"qkit_{name.partition('.')[0]}._runtime.cards")
    cards.card_of = lambda device: cards.CARDS["sm_90"]
    ops = importlib.import_module(f"qkit_{name}").OPS
    print(ops[torch.device("cuda")].__name__, ops[torch.device("cuda")].__name__)
"""


def run(*command, fails=False, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done


def wheels(*packages):
    return [next(Path(os.environ["QKIT_DIST"], name).glob("*.whl")) for name in packages]


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    run("git", "clone", "--quiet", ROOT, folder := tmp_path_factory.mktemp("clone"))
    return folder


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    run(*PIP, "download", "--dest", folder, "hatchling", "scikit-build-core", "cmake", "ninja")
    return folder


@pytest.fixture
def asked(build_tools, monkeypatch, tmp_path):
    """Points pip and uv at an empty index. Holds the names that they ask it for."""
    names = set()

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            names.add(self.path.strip("/"))
            self.send_error(404)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        url = f"http://127.0.0.1:{server.server_port}"
        pip = {"PIP_INDEX_URL": url, "PIP_FIND_LINKS": build_tools, "PIP_CONFIG_FILE": os.devnull}
        uv = {"UV_DEFAULT_INDEX": url, "UV_FIND_LINKS": build_tools, "UV_NO_CACHE": 1}
        for name, value in (pip | uv | {"PIP_NO_CACHE_DIR": 1, "HF_HUB_OFFLINE": 1}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.chdir(tmp_path)
        assert not QKIT.exists()
        yield names
        server.shutdown()
    run(*PIP, "uninstall", "--yes", *NAMES)


def do_the_main_job(*formats, env=None):
    """Compresses a small random model, scores it against the original, and generates. Returns each stderr."""
    save = "import sys; sys.path.append(sys.argv[1]); import tiny; "
    save += "tiny.save_tiny('llama', 'dense', template=tiny.TEMPLATE); print(tiny.TEXT)"
    Path("text").write_text(run(sys.executable, "-c", save, ROOT / "packages/modules/tests").stdout, "utf-8")
    said = {}
    for name in formats:
        calibrate = ["--calibration=text", "--calibration-tokens=512"] if name == "trellis" else []
        commands = {
            "quantize": ["dense", f"--format={name}", "--bits=4", "-o", name, *calibrate],
            "eval": [name, "--text=text", "--reference=dense", "--json"],
            "generate": [name, "the quick", "--raw", "--max-new-tokens=8"],
        }
        done = {verb: run(QKIT, verb, *rest, "--device=cpu", env=env) for verb, rest in commands.items()}
        assert 0 < json.loads(done["eval"].stdout)["kl"] < 0.05
        assert done["generate"].stdout.strip()
        said |= {(name, verb): each.stderr for verb, each in done.items()}
    return said


def chat_and_serve(folder):
    """Both give the same greedy answer."""
    said = run(QKIT, "chat", folder, "--device=cpu", "--max-new-tokens=1", "--temperature=0", input="hello\n").stdout
    with subprocess.Popen(
        [QKIT, "serve", folder, "--device=cpu", "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
            asked = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1, "temperature": 0}
            with urllib.request.urlopen(f"{url}/chat/completions", json.dumps(asked).encode(), timeout=60) as answer:
                served = json.load(answer)
        finally:
            server.terminate()
    assert served["usage"]["completion_tokens"] == 1
    content = served["choices"][0]["message"]["content"]
    assert said == f"{content}\n" or (not content.isprintable() and said.startswith("\\"))  # a terminal gets escapes


def assert_gpus_get_the_references(reason, env=None):
    done = run(sys.executable, "-c", CHOOSE_GPU_KERNELS, env=env)
    assert [name.rpartition(".")[2] for name in done.stdout.split()] == ["reference"] * 2 * len(PACKAGES)
    assert done.stderr.count(reason) == len(PACKAGES)


@pytest.mark.parametrize(
    ("tool", "route"),
    [
        ("pip", "wheels"),
        ("uv", "wheels"),
        ("pip", "folder"),
        ("pip", "git"),
        ("uv", "git"),
        ("uv", "git_subdirectory"),
    ],
)
def test_route(tool, route, clone, asked):
    url = f"git+{clone.as_uri()}"
    what = {
        "wheels": wheels(*PACKAGES),
        "folder": ["."],
        "git": [url],
        "git_subdirectory": [f"{url}#subdirectory=packages/modules"],
    }
    run(*INSTALL[tool], *what[route], cwd=clone if route == "folder" else None)
    assert route == "wheels" or "scikit-build-core" in asked
    assert not [name for name in asked if name.startswith("qkit")]
    assert "slowly" not in run(QKIT, "doctor", "--device=cpu").stdout
    assert not [text for text in do_the_main_job("trellis").values() if "Warning" in text]
    chat_and_serve("trellis")


@pytest.mark.parametrize("tool", INSTALL)
def test_the_index_does_see_a_search_for_a_sibling(tool, asked):
    run(*INSTALL[tool], *wheels("modules"), fails=True)
    assert asked & set(NAMES)


def test_one_package_from_its_subdirectory(clone, asked):
    run(*INSTALL["pip"], f"git+{clone.as_uri()}#subdirectory=packages/routing")
    assert not asked & set(NAMES)
    assert [line for line in run(*PIP, "list").stdout.split() if line.startswith("qkit")] == ["qkit-routing"]
    run(sys.executable, "-c", "import qkit_routing, torch; qkit_routing.routing(torch.randn(5, 8), 3)")


def test_without_a_compiler(clone, asked, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    for name in "uname", "sh":
        (tools / name).symlink_to(shutil.which(name))
    bare = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")} | {"PATH": str(tools)}
    run(*INSTALL["pip"], ".", cwd=clone, env=bare)
    assert "installed without a C++ compiler" in run(QKIT, "doctor", "--device=cpu", env=bare).stdout
    for (name, _), text in do_the_main_job("trellis", "nf4", env=bare).items():
        packages = ["blockwise"] * (name == "nf4") + ["codebooks"]  # the embeddings are in a trellis code in both
        assert sorted(re.findall(r"Warning: qkit slow path: qkit-(\w+) uses", text)) == packages
        assert text.count("Warning") == len(packages)
    assert_gpus_get_the_references("triton finds no C compiler", env=bare)


def test_without_triton(asked):
    run(*INSTALL["pip"], *wheels(*PACKAGES))
    run(*PIP, "uninstall", "--yes", "triton")  # so this test comes last; the next nox session puts it back
    assert not [text for text in do_the_main_job("trellis", "nf4", "mxfp4").values() if "Warning" in text]
    assert_gpus_get_the_references("triton is not installed")
