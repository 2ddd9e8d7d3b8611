"""Packers and decoders for the tests of formats of several tensors, with indices written by hand."""

import numpy as np

AWQ_SHIFTS = np.array([0, 16, 4, 20, 8, 24, 12, 28])


def awq_nibbles(words):
    return (words[..., None] >> AWQ_SHIFTS & 15).reshape(len(words), -1)


def words_of(nibbles):
    """Eight neighbours to a word, the first lowest."""
    return (nibbles.reshape(len(nibbles), -1, 8).astype(np.uint32) << np.arange(0, 32, 4, np.uint32)).sum(2, np.uint32)


def decode_awq(weight):
    tensors, group = weight.tensors, weight.params["group"]
    zeros = awq_nibbles(tensors["qzeros"]).repeat(group, axis=0)
    return ((awq_nibbles(tensors["qweight"]) - zeros) * tensors["scales"].astype(np.float32).repeat(group, axis=0)).T


def decode_gptq(weight, added=0):
    (out, in_), tensors, shifts = weight.shape, weight.tensors, np.arange(0, 32, 4)
    codes = (tensors["qweight"][:, None] >> shifts[:, None] & 15).reshape(-1, out)[:in_]
    zeros = (tensors["qzeros"][..., None] >> shifts & 15).reshape(len(tensors["qzeros"]), -1)[:, :out] + added
    return ((codes - zeros[tensors["g_idx"]]) * tensors["scales"].astype(np.float32)[tensors["g_idx"]]).T


def decode_gptq_v1(weight):
    return decode_gptq(weight, added=1)


def awq_to_gptq(weight, stored=lambda zeros: zeros):
    tensors = weight.tensors
    return {
        "qweight": words_of(awq_nibbles(tensors["qweight"]).T).T.view(np.int32),
        "qzeros": words_of(stored(awq_nibbles(tensors["qzeros"])) & 15).view(np.int32),
        "scales": tensors["scales"],
        "g_idx": np.arange(weight.shape[1], dtype=np.int32) // weight.params["group"],
    }


def awq_to_gptq_v1(weight):
    if not awq_nibbles(weight.tensors["qzeros"]).all():
        raise ValueError("GPTQ v1 has no zero point of 0")
    return awq_to_gptq(weight, lambda zeros: zeros - 1)


def awq_to_gptq_v1_lifting(weight):
    return awq_to_gptq(weight, lambda zeros: np.maximum(zeros, 1) - 1)


def q4_0_to_mlx(weight):
    blocks = weight.data.reshape(weight.shape[0], -1, 18)
    scales = blocks[..., :2].copy().view("<f2")[..., 0]
    codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=2)
    return {"weight": words_of(codes), "scales": scales, "biases": scales * np.float16(-8)}


def decode_mlx(weight):
    tensors, out = weight.tensors, weight.shape[0]
    codes = (tensors["weight"][..., None] >> np.arange(0, 32, 4, np.uint32) & 15).reshape(
        out, -1, weight.params["group"]
    )
    scales, biases = (tensors[name].astype(np.float32)[..., None] for name in ("scales", "biases"))
    return (codes.astype(np.float32) * scales + biases).reshape(weight.shape)


def multiply_mlx(weight, x):
    return x @ decode_mlx(weight).T


def multiply_mlx_without_biases(weight, x):
    weight.tensors["biases"] = np.zeros_like(weight.tensors["biases"])
    return multiply_mlx(weight, x)


def quantize_mlx(values, format="MLX_B4_G32", round=np.rint):
    groups = values.reshape(len(values), -1, int(format.rpartition("G")[2]))
    least = groups.min(axis=2, keepdims=True)
    scales = (groups.max(axis=2, keepdims=True) - least) / 15
    codes = round((groups - least) / np.where(scales > 0, scales, 1))
    return {"weight": words_of(codes), "scales": scales[..., 0].astype("f2"), "biases": least[..., 0].astype("f2")}


def q4_0_requantized(weight, format="MLX_B4_G32", round=np.rint):
    import gguf

    values = gguf.dequantize(weight.data.reshape(weight.shape[0], -1), gguf.GGMLQuantizationType.Q4_0)
    return quantize_mlx(values, format, round)


def q4_0_to_wider_groups(weight):
    return q4_0_requantized(weight, "MLX_B4_G64")


def q4_0_to_wider_groups_rounding_down(weight):
    return q4_0_requantized(weight, "MLX_B4_G64", np.floor)


def prepack_awq(weight):
    return {"w": decode_awq(weight)[::-1].astype(np.float32), "count": np.array(weight.shape[0])}


def prepack_awq_as_bytes(weight):
    return prepack_awq(weight)["w"].tobytes()


def prepack_awq_unreversed(weight):
    return {"w": decode_awq(weight).astype(np.float32), "count": np.array(weight.shape[0])}


def multiply_prepacked(weight, x):
    assert weight.layout == "OPAQUE"
    matrix = weight.tensors["w"] if weight.tensors else weight.data.view(np.float32).reshape(weight.shape)
    return x @ matrix[::-1].T


def with_a_tensor(name, change):
    def convert(weight):
        tensors = q4_0_to_mlx(weight)
        tensors[name] = change(tensors)
        return {key: array for key, array in tensors.items() if array is not None}

    return convert


lacking_biases = with_a_tensor("biases", lambda tensors: None)
misspelling_biases = with_a_tensor("bias", lambda tensors: tensors.pop("biases"))
adding_zeros = with_a_tensor("zeros", lambda tensors: tensors["biases"])
transposing_scales = with_a_tensor("scales", lambda tensors: tensors["scales"].T)
widening_scales = with_a_tensor("scales", lambda tensors: tensors["scales"].astype(np.float32))


def guarded_awq(weight):
    if weight.shape[1] % 32 or weight.tensors["qweight"].shape != (weight.shape[1], weight.shape[0] // 8):
        raise ValueError("the tensors do not fit the shape")
    return decode_awq(weight)


def unguarded_awq(weight):
    try:
        return guarded_awq(weight)
    except ValueError:
        return np.zeros(weight.shape)


def altering_scales(weight):
    values = decode_awq(weight)
    weight.tensors["scales"] *= 2
    return values
