"""Memory stays within the plan and the container, and what spills comes back whole."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.measure import measure
from fp4mix import Fp4mixError, InputError, export_model, machine, plan_export
from fp4mix.export import resources
from fp4mix.network.pool import ActivationPool
from fp4mix.network.stream import Stream, make_batches
from tests.support import published
from tests.support.exports import as_flags, write_recipe, write_samples

CPU = torch.device("cpu")


def random_samples(count, length):
    return np.random.default_rng(0).integers(21, 384, (count, length)).tolist()


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("mistral", {"num_hidden_layers": 1}),
        ("nemotron_h", {"hybrid_override_pattern": "M*", "chunk_size": 8}),
    ],
)
def test_no_tensor_grows_with_a_samples_length_squared(tiny, tmp_path, kind, overrides):
    source, recipe = tiny(kind, **overrides), write_recipe(tmp_path, ("*_proj", "fp8"))
    options = write_samples(tmp_path, random_samples(1, 4096))
    with LargestTensor() as largest:
        export_model(source, tmp_path / "out", recipe=recipe, rounding="max", seq_len=4096, **options)
    assert 4096 * 128 <= largest.elements <= 4096 * 512


def test_a_sample_longer_than_seq_len_counts_against_the_memory(tiny, tmp_path, monkeypatch):
    source, options = tiny("llama", num_hidden_layers=1), {"rounding": "weighted", "seq_len": 64}
    planned = plan_export(source, samples=64, **options).peak_memory_bytes
    monkeypatch.setattr(resources, "memory_limit", lambda: planned)
    export_model(source, tmp_path / "short", **options, **write_samples(tmp_path, random_samples(64, 64)))
    with pytest.raises(InputError, match=r"of memory.*shorter samples"):
        export_model(source, tmp_path / "long", **options, **write_samples(tmp_path, random_samples(1, 4096)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "overrides", "length"),
    [
        ("mistral", {"num_hidden_layers": 1, "intermediate_size": 4096}, 16384),
        ("mixtral", {"num_hidden_layers": 1, "intermediate_size": 16384, "num_local_experts": 2}, 4096),
        ("nemotron_h", {"hybrid_override_pattern": "M*", "mamba_num_heads": 64, "chunk_size": 128}, 8192),
        ("glm_moe_dsa", {"index_n_heads": 32}, 2048),
        ("deepseek_v3", {"num_attention_heads": 32, "num_key_value_heads": 32}, 3072),
        ("deepseek_v32", {"num_attention_heads": 32, "num_key_value_heads": 32}, 3072),
    ],
)
def test_the_commands_peak_on_one_long_sample_is_within_the_plan(tiny, tmp_path, kind, overrides, length):
    overrides = overrides | {"max_position_embeddings": length}
    source = (
        published.build(kind, tmp_path / "source", **overrides)
        if kind in published.FAMILIES
        else tiny(kind, **overrides)
    )
    options = {"recipe": write_recipe(tmp_path, ("*", "fp8")), "rounding": "max", "seq_len": length}
    options |= write_samples(tmp_path, random_samples(1, length)) | {"device": "cpu"}
    usage = measure([sys.executable, "-m", "fp4mix", "export", source, tmp_path / "out", *as_flags(options)])
    assert usage.peak_bytes < plan_export(source, **options).peak_memory_bytes


V2 = ("0::/pod/job", "30 25 0:26 / {}/all rw shared:4 - cgroup2 cgroup2 rw,nsdelegate")
# Without a namespace of its own, a container sees the host's path, and only its own part is mounted.
V1 = (
    "5:memory:/docker/ab/job\n3:cpu,cpuacct:/docker/ab/job\n2:cpuset:/\n0::/",
    "31 25 0:27 /docker/ab {0}/memory ro - cgroup cgroup rw,memory\n"
    "32 25 0:28 /docker/ab {0}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 / {0}/other rw - tmpfs tmpfs rw,cpu",
)
CONTAINERS = {
    "v2, limited above": (
        *V2,
        {"all/pod/job/memory.max": "max", "all/pod/memory.max": 2**28, "all/other/memory.max": 1}
        | {"all/pod/job/cpu.max": "max 100000", "all/pod/cpu.max": "50000 100000"},
    ),
    "v2, limited twice": (
        *V2,
        {"all/pod/job/memory.max": 2**28, "all/memory.max": 2**29}
        | {"all/pod/job/cpu.max": "100000 100000", "all/cpu.max": "800000 100000"},
    ),
    "v1": (
        *V1,
        {"memory/job/memory.limit_in_bytes": 2**28, "memory/memory.limit_in_bytes": 2**63 - 4096}
        | {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}
        | {"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 100000},
    ),
}


@pytest.fixture(params=CONTAINERS)
def container(request, tmp_path, monkeypatch):
    """Stands for /proc/self in a container of 256 MiB and one core."""
    groups, mounts, limits = CONTAINERS[request.param]
    for name, text in {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    return tmp_path


def test_a_containers_limits_bind(tiny, container):
    with pytest.raises(InputError, match=r"this machine allows 268\.4 MB"):
        export_model(tiny("llama"), container / "out", rounding="max")
    assert (machine.cpu_quota(), resources.thread_count()) == (1, 1)


@pytest.mark.parametrize("container", ["v1"], indirect=True)
def test_the_command_keeps_torch_within_the_quota(container):
    code = (
        "import os, pathlib, sys; from fp4mix import machine; from fp4mix.cli.process import tune_process;"
        "machine._PROCESS = pathlib.Path(sys.argv[1]); tune_process(); print(os.environ['OMP_NUM_THREADS'])"
    )
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", code, container], env=variables) == b"1\n"


def test_without_cgroups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    assert machine.cpu_quota() is None and machine.core_count() >= 1 and machine.memory_limit() > 2**29


def spilled_stream(folder):
    stream = Stream(make_batches([50], 50), ActivationPool(CPU, 0, folder))
    stream.advance(lambda batch, state: state.update(hidden=torch.arange(400.0).view(1, 50, 8)))
    return stream


def test_short_reads_are_continued(tmp_path, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:99]], offset))
    assert spilled_stream(tmp_path).arrays["hidden"].read(3, 50).flatten().tolist() == list(range(24, 400))


def test_saved_activations_that_were_cut_short_are_an_error(tmp_path):
    stream = spilled_stream(tmp_path)
    stream.save(tmp_path / "saved", durable=False)
    os.truncate(tmp_path / "saved/hidden", 1596)
    with pytest.raises(Fp4mixError, match="cut short"):
        Stream(stream.batches, stream.pool).load(tmp_path / "saved")


@pytest.mark.slow
def test_a_read_of_more_than_2_gib_is_whole(tmp_path):
    tokens = 2**19 + 1
    array = ActivationPool(CPU, 0, tmp_path).allocate(tokens, (1024,), torch.float32)
    array.write(tokens - 1, torch.ones(1, 1024))
    assert array.read(0, tokens)[-1].eq(1).all()
    array.close()
