"""Each thing that changes the stored bytes must miss, and what does not must hit."""

import importlib.metadata
import os
import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save

from cpu_backend.kernels import library
from tests.engine.starts import start, started
from tests.engine.support import errors, reference_logprobs, tiny_model
from tests.kernels.support import variant as variant


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    model, root = (
        tiny_model(tmp_path_factory.mktemp("model"), "qwen3"),
        tmp_path_factory.mktemp("r"),
    )
    started(model, root)
    return model, root


@pytest.mark.parametrize(
    ("options", "hits"),
    [
        ({"quantization": "cpu_int8"}, (False, False)),
        ({"quantization": "cpu_int4"}, (False, False)),
        ({"dtype": "bfloat16"}, (False, False)),
        ({"hf_overrides": {"rms_norm_eps": 0.5}}, (False, False)),
        ({"model_impl": "transformers"}, (False, False)),
        ({"max_num_seqs": 8}, (True, False)),
        ({"block_size": 32}, (True, False)),
        ({"env": {"VLLM_FLOAT32_MATMUL_PRECISION": "high"}}, (True, False)),
        ({"seed": 5}, (True, True)),
    ],
    ids=str,
)
def test_options(filled, options, hits):
    assert started(*filled, **options)[0].hits == hits


def test_a_checkpoint_that_changes_in_place_misses(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3")
    _, before = started(model, tmp_path)
    file = Path(model, "model.safetensors")
    status, weights = file.stat(), load_file(file)
    content = save({name: -tensor for name, tensor in weights.items()}, {"format": "pt"})
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (file.stat().st_ino, file.stat().st_size) == (status.st_ino, status.st_size)
    run, after = started(model, tmp_path)
    assert run.hits == (False, False) and after != before
    assert run.said("do not serve. Changed: the contents of the checkpoint")
    assert errors(after, reference_logprobs(model, after)).max() < 1e-3


def test_a_checkpoint_that_is_touched_or_named_otherwise_hits(filled, monkeypatch):
    model, root = Path(filled[0]), filled[1]
    for file in model.iterdir():
        file.chmod(0o664)
        file.touch()
    monkeypatch.chdir(model.parent)
    assert started(f"./{model.name}", root)[0].hits == (True, True)


def test_each_variant_has_its_own_entry(filled, variant):
    run, _ = started(*filled)
    assert run.hits[0] == (variant == library.usable_variants()[0])


def test_a_rebuilt_kernel_library_misses(filled, tmp_path, monkeypatch):
    rebuilt = Path(shutil.copy(library.variant_path(), tmp_path))
    monkeypatch.setattr(library, "variant_path", lambda: rebuilt)
    assert started(*filled)[0].hits == (True, True)
    rebuilt.write_bytes(rebuilt.read_bytes() + b"\0")
    assert started(*filled)[0].hits == (False, False)


@pytest.mark.parametrize("package", ["torch", "transformers", "vllm"])
def test_another_version_misses(filled, monkeypatch, package):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: version(name) + ".post1" * (name == package)
    )
    assert started(*filled)[0].hits == (False, False)


def test_a_change_to_any_source_that_the_step_runs_misses(filled, tmp_path, monkeypatch):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    compute_logits, source = Qwen3ForCausalLM.compute_logits, tmp_path / "scaling.py"

    def run_with(factor):
        source.write_text(f"def scale(x):\n    return x * {factor}\n")
        scale = runpy.run_path(source)["scale"]
        monkeypatch.setattr(
            Qwen3ForCausalLM, "compute_logits", lambda self, x: compute_logits(self, scale(x))
        )
        return started(*filled)

    (_, doubled), (again, repeated), (changed, tripled) = run_with(2), run_with(2), run_with(3)
    assert (again.hits, changed.hits) == ((True, True), (True, False))
    assert doubled == repeated != tripled


def test_each_shard_has_its_own_key(filled, monkeypatch):
    from vllm.distributed import get_pp_group, get_tp_group

    from cpu_backend.plugin.artifacts.keys import weights_key
    from cpu_backend.store.entry import entry_id

    with start(*filled) as run:

        def identify():
            return entry_id(weights_key(run.worker.vllm_config, run.worker.get_model(), ""))

        ids = {identify()}
        for group in (get_tp_group(), get_pp_group()):
            for name in ("rank_in_group", "world_size"):
                with monkeypatch.context() as patch:
                    patch.setattr(group, name, 2)
                    ids.add(identify())
    assert len(ids) == 5


@pytest.mark.parametrize(
    "derive",
    [
        lambda model: setattr(model, "doubled", model.norm.weight * 2),
        lambda model: setattr(model, "scale", model.norm.weight[0].item()),
        lambda model: model.layers[0].self_attn.rotary_emb.cos_sin_cache.data[-1].zero_(),
    ],
    ids=["a tensor", "a number", "a buffer outside the state"],
)
def test_a_model_that_computes_more_as_it_loads_is_not_stored(tmp_path, monkeypatch, derive):
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    load_weights = Qwen3ForCausalLM.load_weights

    def load_and_derive(self, weights):
        loaded = load_weights(self, weights)
        derive(self.model)
        return loaded

    monkeypatch.setattr(Qwen3ForCausalLM, "load_weights", load_and_derive)
    run, _ = started(tiny_model(tmp_path / "model", "qwen3"), tmp_path)
    assert run.said("so it is not stored") and not list(tmp_path.glob("store/[ae]*/*"))
