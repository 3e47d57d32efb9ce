import gc
import os

import pytest

from vyre_py.runtime import gpu_unavailable_reason


def pytest_configure(config):
    # With PyTorch loaded, a full collection takes a second, and by default compiling sets off many.
    gc.set_threshold(2000, 20, 100)
    if config.getoption("numprocesses", None):
        # Each core has a worker already, so a library's own threads would only spin.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := gpu_unavailable_reason()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's cache."""
    own = tmp_path_factory.getbasetemp()
    # The workers of a run share one, so that each kernel is compiled once.
    run = own.parent if hasattr(request.config, "workerinput") else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VYRE_CACHE", str(run / "cache"))
        yield


@pytest.fixture(params=["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Every device there is."""
    return request.param


@pytest.fixture
def pinned():
    """Compares a text with a file. `VYRE_UPDATE_PINS=1 pytest -k pinned` writes the files anew."""

    def compare(path, text):
        if os.environ.get("VYRE_UPDATE_PINS"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return compare
