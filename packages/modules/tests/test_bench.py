"""`qkit bench`: the harness on suites written here, then the real suites at their quick sizes."""

import contextlib
import importlib
import json
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from qkit_modules import bench
from qkit_modules.bench import machine, suites, timing

CPU = torch.device("cpu")
CEILINGS = {"bytes_per_second": 8e9, "flops_per_second": 4e12, "dtype": "float32"}
X = torch.arange(1.0, 5.0)
ONLY_ON_A_GPU = "modules.cold", "modules.quantize"  # whole jobs, which no reference makes quick
DRY_RUN = [suite for suite in bench.find_suites() if suite.name not in ONLY_ON_A_GPU]


def case(name="good", **keys):
    return {"name": name, "ours": lambda: X, "check": lambda got: (got, X, 0)} | keys


def takes(seconds, **figures):
    return {"run": lambda: X, "measure": lambda: {"seconds": seconds, **figures}}


def fail(*_):
    raise RuntimeError("broken\non two lines")


@pytest.fixture
def made_up(tmp_path, monkeypatch, qkit):
    """Runs the command where the only suites are `made.up`, of these cases, and `made.gpu`."""
    folder, holder = tmp_path / "made_suites", SimpleNamespace(cases=[])
    folder.mkdir()
    (folder / "__init__.py").touch()
    (folder / "up.py").write_text('"""Made up."""\nimport made_cases\ndef cases(*_):\n    return made_cases.cases')
    (folder / "gpu.py").write_text('"""For a GPU.\n\nMore."""\nDEVICES = ("cuda",)\ndef cases(*_): ...')
    (folder / "script.py").write_text("raise SystemExit('a script must not be imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "made_cases", holder)
    monkeypatch.setattr(suites, "PACKAGES", {"made": "made_suites"})
    monkeypatch.setattr(machine, "ceilings", lambda *_: CEILINGS)

    def run(cases, *arguments):
        holder.cases = cases
        return qkit("bench", *arguments, *([] if "--device" in arguments else ["--device", "cpu"]))

    yield run
    for name in [name for name in sys.modules if name.startswith("made_suites")]:
        del sys.modules[name]


def test_json_has_rates_shares_and_ratios(made_up):
    rivals = {
        "baselines": {"dense": takes(0.25) | {"bytes": 1e9}},
        "peers": {"math, tuned": lambda math: print("a peer's chatter") or takes(math.sqrt(4), MB=7)},
    }
    cases = [
        case(params={"rows": 1}, ours=takes(0.5, MB=3), bytes=1e9, flops=1e11, items=(10, "tokens"), **rivals),
        case("bound by arithmetic", ours=takes(0.5), bytes=1e9, flops=1.5e12),
    ]
    report = json.loads(made_up(cases, "--json").out)
    assert (report["format_version"], report["device"]["type"], report["ceilings"]) == (1, "cpu", CEILINGS)
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    first, second = report["results"]
    dense, peer = first.pop("others").values()
    assert first == {
        "suite": "made.up", "name": "good", "params": {"rows": 1}, "status": "ok", "timing": "own", "unit": "tokens",
        "seconds": 0.5, "bytes_per_second": 2e9, "flops_per_second": 2e11, "items_per_second": 20, "share": 0.25,
        "figures": {"MB": 3},
    }  # fmt: skip
    assert (dense["kind"], dense["speedup"], dense["share"]) == ("baseline", 0.5, 0.5)
    assert (peer["kind"], peer["speedup"], peer["figures"]) == ("peer", 4, {"MB": 7})
    assert second["share"] == 0.75


def test_table_shows_wins_and_losses(made_up):
    rivals = {"slow": takes(6e-5), "fast": takes(1e-5)}
    lines = made_up([case(params={"rows": 1}, ours=takes(2e-5), bytes=4e4, baselines=rivals)]).out.splitlines()
    assert dict(zip(*([cell.strip() for cell in lines[i].split("|")[1:-1]] for i in (-3, -1)), strict=True)) == {
        "case": "good", "rows": "1", "ours": "20.0 µs", "bandwidth": "2.00 GB/s", "of ceiling": "25%",
        "slow": "60.0 µs (3.00×)", "fast": "10.0 µs (0.50×, we lose)",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("verdict", "status", "message"),
    [
        (False, "wrong", "the result is wrong"),
        ((X * 1.1, X, 0.05), "wrong", "relative error 0.1 exceeds 0.05"),
        ((X * torch.nan, X, 0.05), "wrong", "relative error nan"),
        ([(X, X, 0), (X.clamp(max=3), X, 0)], "wrong", "1 of 4 values differ"),
        ((X[None], X, 0.05), "wrong", r"the shape is \[1, 4\], not \[4\]"),
        (None, "error", "check must return"),  # neither of these two could ever fail
        ([], "error", "check must return"),
    ],
)
def test_a_failed_check_is_reported_and_not_timed(made_up, tmp_path, verdict, status, message):
    calls = []
    bad = case("bad", ours=lambda: calls.append("ours"), check=lambda _: verdict, baselines={"b": fail})
    with pytest.raises(SystemExit, match=f"1 of 2 cases failed; the first is made.up, bad: .*{message}"):
        made_up([bad, case()], "--quick", "-o", tmp_path / "out.json")
    bad, good = bench.read_report(tmp_path / "out.json")["results"]
    assert (calls, bad["status"], bad["others"]) == (["ours"], status, {})
    assert "seconds" not in bad
    assert good["seconds"] > 0


def test_no_failure_loses_another_result(made_up, tmp_path):
    saved, seen = tmp_path / "out.json", []

    def cases():
        yield {"name": "setup", "setup": fail}
        yield case("timing", ours={"run": lambda: X, "measure": fail})
        yield case("typo", flop=1)
        yield case("not finite", ours=takes(1, error=torch.nan))
        yield case()
        seen.extend(bench.read_report(saved)["results"])
        fail()

    with pytest.raises(SystemExit, match=r"5 of 6 .* setup: RuntimeError at test_bench.py:\d+: broken on two lines"):
        made_up(cases(), "--quick", "-o", saved)
    assert [result["status"] for result in seen] == ["error"] * 4 + ["ok"]  # saved while the run went on
    assert "['flop']" in seen[2]["message"]


def test_a_lost_device_ends_the_suite_and_keeps_what_came_before(made_up, tmp_path, monkeypatch):
    def fault():
        monkeypatch.setattr("qkit_modules.bench.runner.synchronize", fail)
        return X

    with pytest.raises(SystemExit, match=r"2 of 3 cases failed; the first is made\.up, fault"):
        made_up([case(), case("fault", ours=fault), case(), case()], "--quick", "-o", tmp_path / "out.json")
    good, _, rest = bench.read_report(tmp_path / "out.json")["results"]
    assert good["seconds"] > 0
    assert "run the rest in a new process" in rest["message"]


def test_a_suite_is_skipped_without_what_it_needs(made_up, tmp_path):
    (tmp_path / "made_suites/needy.py").write_text('import no_such_thing\nNEEDS = ("no_such_thing",)\ndef cases(): ...')
    report = json.loads(made_up([case()], "--check", "--json").out)
    assert (report["absent"], [result["suite"] for result in report["results"]]) == (["no_such_thing"], ["made.up"])


def test_peers_that_are_absent_broken_or_wrong_do_not_stop_the_run(made_up):
    peers = {
        "no_such_peer": fail,
        "math, broken": fail,
        "math, wrong": lambda _: takes(1) | {"check": lambda got: (got, -X, 0.1)},
        "math": lambda _: takes(3),
    }
    printed = made_up([case(ours=takes(1), peers=peers)] * 2)
    assert (printed.out + printed.err).count("no_such_peer") == 1
    assert [printed.out.count(text) for text in ("ERROR", "WRONG", "3.00×", "broken on two lines")] == [2, 2, 2, 1]


def test_check_runs_everything_once_and_times_nothing(made_up):
    calls = []
    ours = {"run": lambda w: calls.append("ours") or w, "weights": X.clone, "measure": fail, "figures": fail}
    printed = made_up([case(ours=ours, peers={"math": lambda _: lambda: calls.append("peer")})], "--check", "--json")
    assert calls == ["ours", "peer"]
    assert "seconds" not in printed.out


def test_the_clock_gives_the_median_call_of_each_in_turn(made_up, monkeypatch):
    now, order, ours = [0.0], [], iter([9, 9, 0.1, 0.7, 0.2])  # the check, the warm-up, then three turns
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr("qkit_modules.bench.runner.time", timing.time)

    def spend(who, seconds):
        now[0] += seconds
        order.append(who)
        return X

    cases = [case(ours=lambda: spend("a", next(ours)), baselines={"short": lambda: spend("b", 2**-8)})]
    (result,) = json.loads(made_up(cases, "--json").out)["results"]
    assert (result["seconds"], result["others"]["short"]["seconds"]) == pytest.approx((0.2, 2**-8))
    assert "".join(order).endswith("abbb" * 3)


@pytest.mark.parametrize(("megabytes", "copies", "calls"), [(50, 8, 8), (150, 3, 6), (900, 2, 4), (0.01, 256, 256)])
def test_a_graph_goes_through_more_weights_than_the_cache_holds(monkeypatch, megabytes, copies, calls):
    seen, event = [], SimpleNamespace(record=lambda: None, elapsed_time=lambda _: 12.0)  # in milliseconds
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(torch.cuda, "graph", lambda _: seen.append("capture") or contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    for name in ("current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    sample = timing.GraphSampler({"run": seen.append, "weights": object, "bytes": megabytes * 2**20})
    warmed = seen[: seen.index("capture")]
    assert len(set(warmed)) == copies
    assert seen[copies + 1 :] == warmed * (calls // copies)
    assert sample() == pytest.approx([0.012 / calls] * 5)


def test_ceilings_count_bytes_read_and_written_and_two_operations_a_term(monkeypatch):
    monkeypatch.setattr(machine, "sampler", lambda contender, *_, eager: lambda: [contender["run"]().numel() / 1e9])
    found = machine.ceilings(CPU, quick=True)  # as if each value of a result took a nanosecond
    assert (found["bytes_per_second"], found["flops_per_second"]) == pytest.approx((8e9, 2 * 256e9))


def test_saved_json_gives_the_same_tables_and_plots_without_running(made_up, tmp_path):
    pytest.importorskip("matplotlib")
    cases = [case(params={"rows": n}, ours=takes(n), baselines={"dense": takes(4)}) for n in (1, 16)]
    cases += [case("alone", ours=takes(1), items=(5, "tokens"))]
    first = made_up(cases, "-o", tmp_path / "out.json", "--plot", tmp_path / "a")
    again = made_up([case(ours=fail)], "--load", tmp_path / "out.json", "--plot", tmp_path / "b")
    assert again.out == first.out
    a, b = ((tmp_path / name / "made.up-cpu.svg").read_bytes() for name in "ab")
    assert a == b
    assert len(a) < 30_000
    assert {"over dense", "rows", "16", "alone", "tokens/s"} <= set(ElementTree.fromstring(a).itertext())


def test_list_names_the_suites_and_no_script(made_up):
    assert [line.split(None, 1) for line in made_up([], "--list").out.splitlines()] == [
        ["made.gpu", "cuda       For a GPU."],
        ["made.up", "cpu, cuda  Made up."],
    ]


def test_patterns_choose_by_name_by_either_half_and_by_device():
    def names(*patterns, device=None):
        return [suite.name for suite in bench.select_suites(patterns, device)]

    assert names("routing.route", "rout*") == ["routing.route", "routing.permute"]
    assert names("experts") == ["codebooks.experts", "layouts.experts", "blockwise.experts"]
    assert names("experts", device="cpu") == ["blockwise.experts"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["nope"], "suite must match one of made.gpu, made.up, got 'nope'"),
        (["gpu"], "device must be cuda for the suite 'gpu', got 'cpu'"),
        (["--device", "abacus"], "device must be one that this machine has, got 'abacus'"),
        (["--threads", "0"], "threads must be at least 1 .*got 0"),
        (["-o", "missing/out.json"], "output must be a file in a folder that exists"),
        (["--plot", "plots", "--check"], "plot needs times"),
        (["--plot", "newer.json"], "plot must be a folder, got the file 'newer.json'"),
        (["--load", "missing.json"], "load must be a JSON file that qkit bench wrote, got 'missing.json'"),
        (["--load", "newer.json"], "load must have format_version 1, got 2"),
        (["--load", "partial.json"], "load must be a whole report, got 'partial.json', which lacks absent, .*status"),
        (["--load", "newer.json", "up"], "load runs nothing, so it cannot go with SUITE"),
    ],
)
def test_bad_arguments(made_up, tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "newer.json").write_text('{"format_version": 2}')
    (tmp_path / "partial.json").write_text('{"format_version": 1, "results": [{}]}')
    with pytest.raises(SystemExit, match=complaint):
        made_up([case(ours=fail)], *arguments)


@pytest.mark.parametrize("suite", DRY_RUN, ids=lambda suite: suite.name)
def test_every_suite_passes_its_checks(suite):
    """Those for a GPU run too, on the references."""
    for name in suite.needs:
        pytest.importorskip(name)
    results = list(bench.Runner(bench.Options(CPU, quick=True, check_only=True)).run(suite))
    baselines = [entry for result in results for entry in result["others"].values() if entry["kind"] == "baseline"]
    assert results
    assert [entry["message"] for entry in results + baselines if entry["status"] != "ok"] == []


def test_a_real_suite_is_timed_against_measured_ceilings(qkit):
    report = json.loads(qkit("bench", "blockwise.experts", "--quick", "--json", "--device", "cpu").out)
    assert [result["params"] for result in report["results"]] == [{"tokens": 1}, {"tokens": 16}]
    for result in report["results"]:
        assert result["flops_per_second"] * result["seconds"] == pytest.approx(8 * result["params"]["tokens"] * 64**2)
        assert result["share"] >= result["bytes_per_second"] / report["ceilings"]["bytes_per_second"] > 0


def test_a_real_suite_notices_a_wrong_kernel(qkit, monkeypatch):
    matrix = importlib.import_module("qkit_codebooks.benchmarks.layer")
    monkeypatch.setattr(matrix, "trellis_linear", lambda *given, run=matrix.trellis_linear: run(*given) * 1.001)
    with pytest.raises(SystemExit, match=r"2 of 2 cases failed.*relative error 0\.001"):
        qkit("bench", "codebooks.layer", "--quick", "--check", "--device", "cpu")
