"""When the plugin turns itself on, and what it says when it cannot."""

import importlib.metadata
import subprocess
import sys

import pytest

import cpu_backend
from cpu_backend.errors import Refusal
from cpu_backend.host import versions
from cpu_backend.plugin import entry
from tests.engine.servers import run_script


def install(directory, name, version, entry_points=""):
    """Make `directory` hold an installed distribution, as far as its metadata goes."""
    info = directory / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.fixture(autouse=True)
def resolved_platform():
    """vLLM chooses its platform once a process; let it do so before a test changes anything."""
    from vllm.platforms import current_platform

    assert current_platform.is_cpu()


@pytest.fixture
def other_platform(tmp_path, monkeypatch):
    """Installs another vendor's platform plugin, whose probe runs the given statement."""

    def install_plugin(statement):
        (tmp_path / "npu_plugin.py").write_text(f"def probe():\n    {statement}\n")
        install(tmp_path, "npu_plugin", "1.0", "[vllm.platform_plugins]\nnpu = npu_plugin:probe\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield install_plugin
    sys.modules.pop("npu_plugin", None)


def test_importing_the_package_loads_neither_torch_nor_vllm():
    code = "import sys, cpu_backend; sys.exit('torch' in sys.modules or 'vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("probe", "setting", "active"),
    [
        ("return None", "", True),
        ("raise OSError", "", True),
        ("return None", "0", False),
        ("return 'npu_plugin.Platform'", "", False),
        ("return 'npu_plugin.Platform'", "1", True),
    ],
)
def test_on_only_where_no_other_platform_is(other_platform, monkeypatch, probe, setting, active):
    other_platform(probe)
    monkeypatch.setenv("CPU_BACKEND", setting)
    assert cpu_backend.platform_plugin() == (entry.PLATFORM if active else None)


def test_off_where_vllm_finds_an_accelerator(monkeypatch, tmp_path):
    (tmp_path / "libtpu.py").touch()  # All that vLLM asks of a TPU host.
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert cpu_backend.platform_plugin() is None
    finally:
        sys.modules.pop("libtpu", None)


def test_a_meaningless_switch_is_refused(monkeypatch):
    monkeypatch.setenv("CPU_BACKEND", "maybe")
    assert cpu_backend.platform_plugin() == entry.PLATFORM
    with pytest.raises(Refusal, match="CPU_BACKEND='maybe'"):
        cpu_backend.general_plugin()


@pytest.mark.parametrize("version", ["0.35.0", "0.37.0", "0.3.6", "1.36.0", "0.360.0"])
def test_an_unsupported_vllm_is_refused(tmp_path, monkeypatch, version):
    from cpu_backend.plugin.platform import CPUBackendPlatform

    install(tmp_path, "vllm", version)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Refusal, match=f"vLLM {version} is installed.*pip install"):
        CPUBackendPlatform()


@pytest.mark.parametrize("version", ["0.36.0", "0.36.1.dev7+g1a2b3c", "0.36.0+cpu"])
def test_any_build_of_a_supported_vllm_is_accepted(tmp_path, monkeypatch, version):
    install(tmp_path, "vllm", version)
    monkeypatch.syspath_prepend(tmp_path)
    versions.require_supported_vllm()
    assert importlib.metadata.version("vllm") == version


def test_target_device_cpu_is_explained(tmp_path):
    script = tmp_path / "start.py"
    script.write_text("from vllm import LLM\nLLM('no-model-is-needed')\n")
    status, output = run_script(script, {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"})
    assert status != 0
    assert "Refusal: VLLM_TARGET_DEVICE=cpu makes vLLM skip platform plugins" in output
