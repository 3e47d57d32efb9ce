"""What only a GPU can show of the GEMM: every batch size, huge arrays, streams, threads and graphs."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from vyre_py.kernels import gemm
from vyre_py.kernels.gemm import launch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
TIERS = [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]


def normal(*shape, type):
    return torch.randn(*shape, device="cuda").to(type)


@pytest.mark.parametrize(("type", "tensor_cores"), TIERS)
@pytest.mark.parametrize(("k", "n"), [(768, 3072), (4608, 256), (131, 67)])
def test_a_row_has_the_same_bits_in_every_batch(type, tensor_cores, k, n):
    """Every M from 1 to 4,096, and so both sides of every boundary between kernels."""
    x, w, bias = normal(4096, k, type=type), normal(k, n, type=type), normal(n, type=type)
    stored_across = w.T.contiguous()
    products = (
        lambda rows, out: gemm.forward(rows, w, bias, out, tensor_cores=tensor_cores),
        lambda rows, out: gemm.backward_dx(rows, stored_across, out, tensor_cores=tensor_cores),
    )
    for product, added in zip(products, (bias, 0), strict=True):
        expected, out = torch.empty(2, 4096, n, device="cuda")
        product(x, expected)
        torch.testing.assert_close(expected.double(), x.double() @ w.double() + added, atol=0.02, rtol=0)
        differs = torch.zeros((), dtype=torch.bool, device="cuda")
        for m in range(1, 4097):
            # The last rows, so that each also stands at another place in each batch.
            product(x[-m:], out[:m])
            differs |= (out[:m] != expected[-m:]).any()
        assert not differs


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_past_2_to_the_31_elements(tensor_cores):
    m, k = (1 << 25) + 3, 64
    x = torch.zeros(m, k, device="cuda", dtype=torch.bfloat16)
    x[-3:] = torch.randint(-3, 4, (3, k), device="cuda")
    w = torch.randint(-1, 2, (k, k), device="cuda").bfloat16()
    y = gemm.forward(x, w, tensor_cores=tensor_cores)
    assert torch.equal(y[-4:], x[-4:] @ w)
    assert torch.equal(gemm.backward_dx(x, w, out=y, tensor_cores=tensor_cores)[-4:], x[-4:] @ w.T)
    dw = gemm.backward_dw(x, y, torch.zeros(k, k, device="cuda"), tensor_cores=tensor_cores)
    assert torch.equal(dw, x[-3:].float().T @ y[-3:].float())


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_an_address_that_is_not_aligned_changes_nothing(tensor_cores):
    x, w = normal(200, 256, type=torch.bfloat16), normal(256, 128, type=torch.bfloat16)
    expected = gemm.forward(x, w, tensor_cores=tensor_cores)
    shifted = [torch.cat([a.new_zeros(1), a.flatten()])[1:].view(a.shape) for a in (x, w, expected * 0)]
    assert torch.equal(gemm.forward(*shifted[:2], out=shifted[2], tensor_cores=tensor_cores), expected)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1000, 1001, 1003), (3000, 136, 5001), (9000, 200, 203), (2100, 2120, 4200), (5, 4099, 72)],
)
def test_the_kernels_chosen_give_the_bits_of_mma_on_the_arrays_as_they_are(m, k, n):
    """With padded factors, split sums, and several tiles for each workgroup, of few iterations or many."""
    x, w, dy = (normal(*shape, type=torch.bfloat16) for shape in ((m, k), (k, n), (m, n)))
    bias, dw = normal(n, type=torch.bfloat16), normal(k, n, type=torch.float32)

    def products():
        launch.forget_plans()
        return [
            gemm.forward(x, w, bias, tensor_cores=True),
            gemm.backward_dx(dy, w, tensor_cores=True),
            gemm.backward_dw(x, dy, dw.clone(), tensor_cores=True),
            gemm.backward_dw(x, dy, torch.empty_like(w), accumulate=False, tensor_cores=True),
        ]

    with mock.patch.multiple(launch, _families=lambda *_: ["mma"], _is_worth_padding=lambda *_: False):
        expected = products()
    assert all(map(torch.equal, products(), expected))


@pytest.mark.parametrize(("type", "k", "n"), [(torch.float32, 8192, 64), (torch.bfloat16, 8191, 63)])
def test_scratch_is_safe_across_threads_and_streams(type, k, n):
    w = normal(k, n, type=type)
    inputs = [normal(32, k, type=type) for _ in range(4)]
    expected = [gemm.forward(x, w, tensor_cores=True) for x in inputs]
    torch.cuda.synchronize()

    def work(x, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [gemm.forward(x, w, tensor_cores=True) for _ in range(50)]
            return all(torch.equal(result, wanted) for result in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, inputs, expected))


@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize(("k", "n"), [(8192, 72), (8191, 71)])
@pytest.mark.parametrize("names_stream", [False, True])
def test_a_split_product_replays_in_a_graph(tensor_cores, k, n, names_stream):
    x, w = normal(32, k, type=torch.float16), normal(k, n, type=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream() if names_stream else None
        y = gemm.forward(x, w, tensor_cores=tensor_cores, stream=stream)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, gemm.forward(x, w, tensor_cores=tensor_cores))
