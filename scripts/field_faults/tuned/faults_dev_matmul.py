"""Faulty NumPy kernels."""

import numpy as np
from dev_helpers import *

FAULTS = []
add = collector(FAULTS, "matmul")


@add("The grid of 16-row groups is sized by floor division", "Q4_K", "unwritten-rows", "ml-explore/mlx/issues/4250")
def _(bad, w, x):
    y = mul(x, dense(w))
    if bad:
        y[:, w.shape[0] // 16 * 16 :] = 0
    return y


@add("Split-K in four, used from 1,024 columns, loses the remainder", "Q5_1", "dropped-blocks")
def _(bad, w, x):
    m = dense(w)
    if bad and w.shape[1] >= 1024:
        m[:, w.shape[1] // 128 * 128 :] = 0
    return mul(x, m)


@add(
    "The last 64-wide tile is moved back to fit, and its overlap is not masked",
    "IQ4_NL",
    "double-counted",
    "ml-explore/mlx/pull/3912",
)
def _(bad, w, x):
    m = dense(w)
    if bad and w.shape[1] > 64 and w.shape[1] % 64:
        m[:, -64:-32] *= 2
    return mul(x, m)


@add(
    "The upper four mins take their top bits from the scales' bytes",
    "Q4_K",
    "sub-scales wrong-offset miswired-bits ignored-bits",
)
def _(bad, w, x):
    b = blocks(w)
    scales, mins = k_scales(b[:, 4:16])
    if bad:
        mins[:, 4:] = mins[:, 4:] & 15 | scales[:, 4:] & 48
    return mul(x, k_values(b, scales, mins, plane(b[:, 16:], 4, 32)))


@add(
    "The mask for the fifth bit is not advanced between 64-element chunks",
    "Q5_K",
    "high-bits miswired-bits ignored-bits",
)
def _(bad, w, x):
    b = blocks(w)
    if bad:
        b[:, 16:48] = (b[:, 16:48] & 3) * 0x55
    return mul(x, dense(w, b))


@add("Sub-scales are plain char, which is unsigned on ARM", "Q6_K", "scale-sign sub-scales miswired-bits")
def _(bad, w, x):
    b = blocks(w)
    codes = (plane(b[:, :128], 4, 64) | plane(b[:, 128:192], 2, 32) << 4) - 32
    scales = b[:, 192:208] if bad else b[:, 192:208].view(np.int8)
    return mul(x, (half(b, 208) * scales)[..., None] * codes.reshape(-1, 16, 16))


@add(
    "Four is taken off where the mask bit is set, not where it is clear", "Q3_K", "high-bits code-values miswired-bits"
)
def _(bad, w, x):
    b = blocks(w)
    if bad:
        b[:, :32] ^= 255
    return mul(x, dense(w, b))


@add("The doubled value table is used with the full E8M0 scale", "MXFP4", "constant-factor wrong-scale")
def _(bad, w, x):
    return mul(x, dense(w)) * F(2 if bad else 1)


@add("Nibbles are taken as neighbouring pairs", "MXFP4", "code-order miswired-bits", "kekzl/imp/pull/567")
def _(bad, w, x):
    b = blocks(w)
    if bad:
        b[:, 1:] = pack(plane(b[:, 1:], 4, 1), 4, 16)
    return mul(x, dense(w, b))


@add("One entry of the value table has its digits exchanged", "IQ4_XS", "codebook code-values")
def _(bad, w, x):
    b = blocks(w)
    table = IQ4.copy()
    if bad:
        table[12] = 35
    scales = (plane(b[:, 4:8], 4, 1) | plane(b[:, 2:4], 2, 1) << 4) - 32
    return mul(x, (half(b, 0) * scales)[..., None] * table[plane(b[:, 8:], 4, 16)].reshape(-1, 8, 32))


@add("The eighth sign of each group is not derived from the parity", "IQ2_XS", "miswired-bits")
def _(bad, w, x):
    b = blocks(w)
    m = dense(w).reshape(len(b), 32, 8)
    if bad:
        signs = (b[:, 3:66:2] >> 1)[..., None]
        m[..., 7] *= 1 - 2 * (np.unpackbits(signs, axis=-1).sum(-1).astype(np.int32) & 1)
    return mul(x, m)


@add("The ninth bit of the grid index is lost in a uint8", "IQ3_S", "ignored-bits high-bits")
def _(bad, w, x):
    b = blocks(w)
    if bad:
        b[:, 66:74] = 0
    return mul(x, dense(w, b))


@add("The sum of x that undoes the +1 of the codes covers half of each block", "TQ2_0", "wrong-offset")
def _(bad, w, x):
    b = blocks(w)
    codes = plane(b[:, :64], 2, 32).astype(F)
    codes[:, : 128 if bad else 256] -= 1
    return mul(x, half(b, 64) * codes)


@add("The four tail bytes give their trits byte by byte", "TQ1_0", "code-order miswired-bits")
def _(bad, w, x):
    m = dense(w).reshape(-1, 256)
    if bad:
        m[:, 240:] = flat(m[:, 240:].reshape(-1, 4, 4).transpose(0, 2, 1))
    return mul(x, m)


@add("A loop unrolled by two uses the first block's scale for both", "Q5_0", "wrong-scale ignored-bits miswired-bits")
def _(bad, w, x):
    b = blocks(w).reshape(w.shape[0], -1, 22)
    if bad:
        b[:, 1::2, :2] = b[:, :-1:2, :2]
    return mul(x, dense(w, b))


@add("The second 8-row tile of a batch reads the first tile's x", "Q2_K", "batch-rows activation-values")
def _(bad, w, x):
    return mul(x[np.arange(len(x)) % 8] if bad else x, dense(w))


@add("The batched path stores its result column by column", "BF16", "batch-rows misplaced-rows")
def _(bad, w, x):
    y = mul(x, dense(w))
    return y.T.reshape(y.shape).copy() if bad else y


@add("Batches above four go through a bfloat16 GEMM", "Q6_K", "undeclared-rounding batch-rows")
def _(bad, w, x):
    m = dense(w)
    if bad and len(x) > 4:
        m, x = (((v.view(np.uint32) + 0x8000) & 0xFFFF0000).view(F) for v in (m, x))
    return mul(x, m)


@add("The row index is kept in eight bits", "IQ1_S", "misplaced-rows")
def _(bad, w, x):
    y = mul(x, dense(w))
    return y[:, np.arange(w.shape[0]) & 255] if bad else y


@add(
    "Int8: the block sum of x is stored as fp16",
    "Q4_1",
    "overflow not-finite activation-range wrong-offset undeclared-rounding",
    "ikawrakow/ik_llama.cpp/pull/1659",
    ROW + "\nactivation_range = [0.01, 60000]",
)
def _(bad, w, x):
    b = blocks(w)
    q, d = q8(x)
    sums = (q * d).sum(-1)
    if bad:
        sums = sums.astype(np.float16)
    return mul(flat(q * d), half(b, 0) * plane(b[:, 4:], 4, 16)) + mul(sums, half(b, 2))


@add(
    "Int8: the two block scales are multiplied in fp16",
    "Q8_0",
    "undeclared-rounding subnormal-scale wrong-scale activation-range overflow not-finite",
    "ikawrakow/ik_llama.cpp/issues/2498",
    ROW + "\nactivation_range = [0.001, 100]",
)
def _(bad, w, x):
    b = blocks(w)
    q, d = q8(x)
    codes = b[:, 2:].view(np.int8).reshape(w.shape[0], -1, 32).astype(F)
    dots = q.transpose(1, 0, 2) @ codes.transpose(1, 2, 0)
    scale = d.transpose(1, 0, 2) * half(b, 0).reshape(w.shape[0], -1).T[:, None]
    if bad:
        scale = scale.astype(np.float16)
    return (dots * scale.astype(np.float64)).sum(0).astype(F)


@add(
    "Int8: a block of zero activations divides zero by zero",
    "Q4_K",
    "nan-from-zeros not-finite",
    "vllm-project/tpu-inference/pull/1694",
)
def _(bad, w, x):
    q, d = q8(x, 256)
    if bad:
        q = np.rint(x.reshape(q.shape) / d)
    return mul(flat(q * d), dense(w))


@add("Int8: activations are rounded by adding a half and casting", "Q4_0", "activation-rounding")
def _(bad, w, x):
    q, d = q8(x)
    if bad:
        q = np.trunc(x.reshape(q.shape) * inverse(d) + F(0.5))
    return mul(flat(q * d), dense(w))


@add(
    "Int8: the peak's reduction stops one shuffle early, and sees 16 of 32 lanes",
    "Q5_0",
    "activation-scale activation-values",
)
def _(bad, w, x):
    q, d = q8(x)
    if bad:
        v = x.reshape(q.shape)
        d = np.abs(v[..., :16]).max(-1, keepdims=True) / F(127)
        q = np.clip(np.rint(v * inverse(d)), -127, 127)
    return mul(flat(q * d), dense(w))


@add(
    "Int8: every row of a batch is scaled back with the first row's scales",
    "Q3_K",
    "batch-rows activation-scale activation-values",
)
def _(bad, w, x):
    q, d = q8(x, 256)
    return mul(flat(q * (d[:1] if bad else d)), dense(w))


@add("Int8: the permute after the AVX2 packs is missing", "Q8_0", "code-order activation-values miswired-bits")
def _(bad, w, x):
    q, d = q8(x)
    if bad:
        q = q.reshape(len(x), -1, 8, 4)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(q.shape)
    return mul(flat(q * d), dense(w))


@add(
    "Converted activations are cached by address and size",
    "Q4_K",
    "stale-activations activation-values",
    "paiml/aprender/issues/3727",
    stateful=True,
)
def _(bad):
    kept = {}

    def kernel(w, x):
        key = (x.ctypes.data, x.shape)
        if not bad or kept.get("key") != key:
            kept.update(key=key, x=x.copy())
        return mul(kept["x"], dense(w))

    return kernel


@add("The last decoded weight is reused when the shape is the same", "IQ2_XXS", "stale-weight", stateful=True)
def _(bad):
    kept = {}

    def kernel(w, x):
        if not bad or kept.get("shape") != w.shape:
            kept.update(shape=w.shape, m=dense(w))
        return mul(x, kept["m"])

    return kernel


@add(
    "The split-K workspace for long rows is cleared only when it is resized",
    "Q8_0",
    "accumulates stale-activations unwritten-memory",
    stateful=True,
)
def _(bad):
    kept = {"y": np.zeros(0)}

    def kernel(w, x):
        y = mul(x, dense(w))
        if w.shape[1] < 512:
            return y
        if not bad or kept["y"].shape != y.shape:
            kept["y"] = np.zeros_like(y)
        kept["y"] += y
        return kept["y"].copy()

    return kernel


@add("The codes are made signed in the caller's buffer", "Q4_0", "changed-by-use")
def _(bad, w, x):
    b = w.data.reshape(-1, 18) if bad else blocks(w)
    b[:, 2:] ^= 0x88
    return mul(x, half(b, 0) * ((plane(b[:, 2:], 4, 16) ^ 8) - 8))


@add("A fused epilogue's clamp at 7 is left switched on", "F16", "not-linear overflow")
def _(bad, w, x):
    y = mul(x, dense(w))
    return np.clip(y, -7, 7) if bad else y
