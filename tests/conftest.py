import os

import pytest

# The workers share the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind, **overrides)` is the folder of a tiny source model. It is shared: copy it to change it."""
    from tests.support.tiny_models import build

    built = {}

    def get(kind, **overrides):
        key = repr((kind, sorted(overrides.items())))
        if key not in built:
            # Holding the overrides keeps the address of `edit`, which is in the key, from being reused.
            built[key] = build(kind, tmp_path_factory.mktemp(kind) / f"tiny-{kind}", **overrides), overrides
        return built[key][0]

    return get


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, to which the real client and child processes are pointed."""
    from tests.support.hub_server import running_hub

    with running_hub(tmp_path / "hf-home", monkeypatch) as server:
        yield server
