"""Rotary position embeddings, in place, on the queries and keys of one fused projection."""

import numpy as np

import vyre_py as vy


@vy.function
def rotate(heads, cos, sin):
    half = len(cos)
    for pair in range(vy.local_id.x, len(heads) * half, vy.workgroup_size.x):
        head, d = heads[pair // half], pair % half
        a, b = vy.f32(head[d]), vy.f32(head[d + half])
        head[d], head[d + half] = head.dtype(a * cos[d] - b * sin[d]), head.dtype(b * cos[d] + a * sin[d])


@vy.kernel(workgroup=128)
def rope(q: vy.InOut, k: vy.InOut, cos: vy.In[vy.f32], sin: vy.In[vy.f32]):
    """`q` and `k` are [token, head, dimension], and may differ in their number of heads."""
    token = vy.workgroup_id.x
    rotate(q[token], cos[token], sin[token])
    rotate(k[token], cos[token], sin[token])


def main(device="auto"):
    tokens, size = 5, 64
    qkv = np.random.default_rng(0).standard_normal((tokens, 6 + 2 + 2, size)).astype(vy.bf16)
    angles = np.arange(tokens)[:, None] * 10000.0 ** (-np.arange(0, size, 2) / size)
    expected = qkv.astype(np.float64)
    turned = (expected[:, :8, : size // 2] + 1j * expected[:, :8, size // 2 :]) * np.exp(1j * angles)[:, None]
    expected[:, :8] = np.concatenate([turned.real, turned.imag], axis=2)

    q, k, _v = np.split(qkv, [6, 8], axis=1)  # Views, as `qkv.split(...)` gives in PyTorch.
    rope(q, k, np.float32(np.cos(angles)), np.float32(np.sin(angles)), grid=tokens, device=device)
    np.testing.assert_allclose(qkv.astype(np.float64), expected, rtol=2**-8, atol=1e-6)
    print("The queries and keys match NumPy's, and the values are untouched.")


if __name__ == "__main__":
    main()
