import sys

import pytest

from labs.system import gpus
from labs.system.doctor import nvlink_finding, topology_finding
from labs.system.nsys import sampling_works

LISTING = "".join(f"{n}, GPU-{n}abc, NVIDIA A100-SXM4-40GB, 40960, 580.65.06\n" for n in range(2))
UP = "GPU {}: A100 (UUID: GPU-x)\n\t Link 0: 25 GB/s\n\t Link 1: 25 GB/s\n"
INACTIVE = (
    "GPU 1: A100 (UUID: GPU-x)\nNVML: Unable to retrieve NVLink information as all links are "
    "inActive\n"
)
TOPOLOGY = (
    "\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\x1b[0m\nGPU0\t X \tNV2\tSYS\t0-7\nGPU1\tNV2\t X "
    "\tSYS\t0-7\nNIC0\tSYS\tSYS\t X \n"
)


@pytest.mark.parametrize(
    ("status", "state"),
    [
        (UP.format(0) + UP.format(1), "up"),
        (UP.format(0) + "\t Link 2: <inactive>\n", "partly down"),
        (UP.format(0) + INACTIVE, "partly down"),
        (UP.format(0).replace("25 GB/s", "<inactive>"), "down"),
        (INACTIVE, "down"),
        ("", "absent"),
        ("GPU 0: Tesla T4 (UUID: GPU-x)\n", "absent"),
    ],
)
def test_nvlink_states_are_told_apart(status, state):
    assert gpus.parse_nvlink(status).state == state
    finding = nvlink_finding(status)
    assert (finding.status == "ok", bool(finding.fix)) == (state == "up", "down" in state)


def test_real_samples(shared):
    def sample(name):
        return (shared / "system" / f"{name}.txt").read_text()

    assert gpus.parse_nvlink(sample("nvlink_status_2xa100")) == gpus.Nvlink("up", 24, 0, 300)
    assert gpus.parse_topology(sample("topo_2gpu_nv2")) == {(0, 1): "NV2"}
    assert list(gpus.parse_topology(sample("topo_8xh100")).values()) == ["NV18"] * 28
    assert "PCIe (PHB)" in topology_finding(sample("topo_2gpu_pcie"), {0, 1}).detail
    for year in ("2021", "2025.3"):
        assert sampling_works(sample(f"nsys_status_{year}"))
        assert not sampling_works(sample(f"nsys_status_{year}").replace(": OK", ": Fail"))


@pytest.fixture
def machine(tmp_path, monkeypatch, cli):
    """Runs doctor with a script in the place of nvidia-smi."""

    def run(listing=LISTING, status=0, cuda="13.0"):
        answers = {"nvlink": UP.format(0) + UP.format(1), "topo": TOPOLOGY}
        script = tmp_path / "nvidia-smi"
        script.write_text(
            f"#!{sys.executable}\nimport sys\nprint({answers!r}.get(sys.argv[1], "
            f"{listing!r}))\nsys.exit({status})"
        )
        script.chmod(0o755)
        monkeypatch.setattr(gpus, "torch_cuda_version", lambda: cuda)
        return cli("doctor", "--json")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("BOOTCAMP_TIER")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return run


def finding(report, topic):
    return next(finding for finding in report["findings"] if finding["topic"] == topic)


def test_two_gpus_with_nvlink(machine):
    report = machine().json
    assert (report["tier"], report["gpus"]) == ("multi-gpu", 2)
    assert [finding(report, topic)["status"] for topic in ("GPU", "NVLink", "topology")] == [
        "ok"
    ] * 3


@pytest.mark.parametrize(
    ("setting", "tier"), [("1", "gpu"), ("GPU-1a,0", "multi-gpu"), ("", "cpu"), ("-1,0", "cpu")]
)
def test_only_visible_gpus_count(machine, monkeypatch, setting, tier):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert machine().json["tier"] == tier


def test_each_fault_has_a_fix(machine):
    report = machine(cuda=None).json
    assert report["tier"] == "cpu"
    assert "CPU build" in finding(report, "GPU")["fix"]
    assert "driver" in finding(machine("Failed to initialize NVML", status=18).json, "GPU")["fix"]
    old = machine(LISTING.replace("580.", "535."))
    assert old.status == 1
    assert "needs driver 580" in old.out


def test_no_gpu_is_not_a_problem(machine, cli):
    report = cli("doctor", "--json").json
    assert (report["tier"], report["gpus"], report["ok"]) == ("cpu", 0, True)


def test_bad_settings_are_named(cli, monkeypatch):
    monkeypatch.setenv("BOOTCAMP_WORKSPACE", f"{__file__}/inside")
    assert "Set BOOTCAMP_WORKSPACE" in cli("doctor").out
    monkeypatch.setenv("BOOTCAMP_TIER", "huge")
    assert "multi-gpu" in cli("doctor").refusal
