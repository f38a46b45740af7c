import pytest

from tests.dcp.ranks import Ranks


@pytest.fixture(scope="package")
def ranks():
    server = Ranks()
    yield server
    server.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """With "cuda", all ranks share the first GPU, and the jobs ask for the GPU engine."""
    if request.param == "cuda":
        if not request.config.getoption("--real-gpu"):
            pytest.skip("the simulator cannot run PyTorch's CUDA half")
        if not pytest.importorskip("torch").version.cuda:
            pytest.skip("needs PyTorch's CUDA build")
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.h5"
