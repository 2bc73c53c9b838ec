"""The table of calls. Lengths span several tiles and end inside one, unless a case is about something else."""

from functools import partial

import numpy as np

from contract.calls import BF16, FP16, FP32, bias, dense, mask, paged, segments, varlen

INT_MIN, INT_MAX = -(2**31), 2**31 - 1
CAUSAL = {"is_causal": True}
DECODE = {"is_causal": True, "align": "bottom_right", "wanted": ()}
WITH_LSE = {"return_residual": True}


def attention(*sizes, **options):
    return partial(dense, *sizes, **options)


def packed(*starts, **options):
    return partial(varlen, *starts, **options)


def pages(*sizes, **options):
    return partial(paged, *sizes, **options)


def lengths(queries, keys):
    return {"query_seq_lengths": queries, "key_value_seq_lengths": keys}


def traced(scale):
    return np.array(scale, np.float32)


def everything(t, s, **overrides):
    options = {
        "local_window_size": (170, 40),
        "align": "bottom_right",
        "query_offset": [3, -20],
        "segment_ids": segments(2, pair=True, padded=True),
        "bias": bias("bnts", hidden=0.05),
        "mask": mask("b1ts", 0.9),
        "scale": traced(0.11),
        "softcap": 3.0,
        "alibi_slopes": "bn",
        "sinks": "bn",
        "dropout_rate": 0.2,
    }
    return attention(t, s, **lengths([t, t - 41], [s - 30, s]), **WITH_LSE, **options | overrides)


# fmt: off

# One call for each main path, with the wildest traced integers. They also run under memcheck and in emulation.
ESSENTIAL = {
    "gpt_oss": attention(421, heads=(8, 1), batch=(1,), **CAUSAL, sinks=True),
    "gpt_oss_window": attention(421, heads=(8, 1), batch=(1,), local_window_size=(127, 0), sinks=True),
    "llama": attention(401, heads=(4, 1), d=128, **CAUSAL),
    "float32": attention(261, 291, dtype=FP32, **WITH_LSE),
    "everything": everything(270, 333),
    "wild_lengths": attention(150, 210, batch=(6,), **CAUSAL, align="bottom_right", sinks=True,
                              **lengths([INT_MAX, -1, 151, 70, INT_MIN, 0], [INT_MAX, 100, 211, -5, INT_MIN, 0])),
    "wild_offsets": attention(150, 210, batch=(6,), **CAUSAL, query_offset=[INT_MAX, INT_MIN, -150, -149, 209, 2**30]),
    "wild_offsets_in_window": attention(150, 210, batch=(6,), local_window_size=(60, 5),
                                        query_offset=[INT_MAX, INT_MIN, 269, 270, -154, -155]),
    "wild_ids": attention(290, segment_ids=lambda rng, sizes: rng.choice(
        np.array([INT_MIN, -1, 0, 7, INT_MAX], np.int32), (2, 29)).repeat(10, axis=1)),
    "wild_decode": attention(2, 700, (8, 2), batch=(4,), **DECODE, key_value_seq_lengths=[INT_MAX, INT_MIN, 1, 701]),
    "varlen": packed([0, 0, 131, 132, 400, 400, 455], tail=21, **CAUSAL, sinks=True),
    "paged": pages(1, [1100, 0, 17], 16, heads=(8, 2), d=128, sinks=True, **WITH_LSE),
}

SHAPES = {
    "full": attention(300, 450),
    "whole_tiles": attention(384, 768, (2, 2), d=128, batch=(1,), dtype=FP16),
    "long": attention(1411, heads=(2, 1), batch=(1,), **CAUSAL),
    "more_tiles_than_cores": attention(140, heads=(12, 12), batch=(9,), **CAUSAL),
    "more_queries_than_keys": attention(520, 131, (3, 3), **CAUSAL),
    "one_key": attention(200, 1),
    "no_keys": attention(5, 0, sinks=True, **WITH_LSE),
    "no_queries": attention(0, 7, sinks=True, **WITH_LSE),
    "group_of_3": attention(277, heads=(6, 2), **CAUSAL),
    "group_of_7": attention(263, heads=(14, 2), d=128, batch=(1,), **CAUSAL),
    "unbatched": attention(200, 230, batch=(), key_value_seq_lengths=[190]),
    "three_batch_axes": attention(140, 150, (2, 1), batch=(2, 3, 2), bias=bias("11ts"), mask=lambda rng, sizes:
                                  rng.random((2, 1, 2, 1, 1, 150)) < 0.7, sinks="bn"),
    "head_1": attention(150, d=1, **CAUSAL),
    "head_20_value_3": attention(200, d=20, dv=3, dtype=FP16),
    "head_32": attention(270, d=32, **CAUSAL),
    "head_72_value_200": attention(210, d=72, dv=200),
    "head_24_value_256": attention(210, d=24, dv=256, **CAUSAL),
    "head_96": attention(300, d=96, **CAUSAL),
    "head_192": attention(270, d=192, dtype=FP16),
    "head_192_value_128": attention(300, d=192, dv=128, **CAUSAL),
    "head_255": attention(140, d=255, **CAUSAL),
    "head_256": attention(333, d=256, **CAUSAL, sinks=True),
    "forward_only": attention(401, **CAUSAL, wanted=()),
    "only_d_query": attention(270, **CAUSAL, sinks=True, wanted=("query",)),
    "only_d_value_and_d_sinks": attention(270, **CAUSAL, sinks=True, wanted=("value", "sinks")),
    "only_d_bias": attention(200, 270, bias=bias("1nts"), wanted=("bias",)),
}

POSITIONS = {
    "bottom_right": attention(200, 470, **CAUSAL, align="bottom_right", **WITH_LSE, lse_cotangent=False),
    "bottom_right_empty_rows": attention(400, 140, **CAUSAL, align="bottom_right", **WITH_LSE),
    "static_offset": attention(300, 400, **CAUSAL, query_offset=-37),
    "lengths": attention(300, 400, batch=(4,), **lengths([300, 129, 0, 1], [257, 400, 10, 0])),
    "query_lengths_alone": attention(300, d=128, **CAUSAL, query_seq_lengths=[128, 211], sinks=True, **WITH_LSE),
    "window_of_one_key": attention(270, local_window_size=0, sinks=True),
    "window_narrow_group_of_3": attention(450, heads=(6, 2), **CAUSAL, local_window_size=33, dtype=FP16),
    "window_narrow_group_of_7": attention(300, 470, (7, 1), d=128, local_window_size=(127, 0), align="bottom_right",
                                          **lengths([300, 190], [470, 201]), sinks=True, **WITH_LSE),
    "window_narrow_long": attention(1300, heads=(2, 2), batch=(1,), local_window_size=(128, 0)),
    "window_both_sides": attention(500, heads=(2, 1), local_window_size=(50, 70)),
    "window_wide": attention(900, heads=(2, 1), batch=(1,), d=128, local_window_size=(511, 0), sinks=True),
    "window_open_right": attention(400, 330, local_window_size=(20, None)),
    "segments": attention(700, heads=(2, 1), d=128, **CAUSAL, segment_ids=segments(4, padded=True)),
    "segments_short_in_window": attention(450, local_window_size=(127, 0), segment_ids=segments(25), sinks=True),
    "segments_shuffled_pair": attention(270, 390, segment_ids=segments(3, shuffled=True, padded=True, pair=True)),
    "varlen_cross": packed([0, 150, 150, 190, 420], [0, 300, 340, 340, 471], tail=9, d=128, **CAUSAL,
                           align="bottom_right", **WITH_LSE),
    "varlen_window": packed([0, 290, 300, 555], heads=(8, 1), local_window_size=(127, 0), sinks=True),
    "varlen_options": packed([0, 100, 270], [0, 170, 300], tail=3, local_window_size=(None, 30), softcap=4.0,
                             alibi_slopes=True, scale=traced(0.1), dropout_rate=0.1, dtype=FP16),
}

SCORES = {
    "sinks_extreme": attention(270, **CAUSAL, sinks=[-np.inf, -80.0, 0.0, 95.0], query_offset=-3, **WITH_LSE),
    "sharp_scores": attention(400, **CAUSAL, scale=4.0),
    "scale_negative": attention(270, **CAUSAL, scale=-0.2),
    "scale_traced": attention(270, **CAUSAL, scale=traced(-0.15)),
    "scale_zero": attention(270, **CAUSAL, scale=traced(0.0)),
    "softcap": attention(300, d=128, **CAUSAL, softcap=1.5),
    "alibi": attention(300, 400, alibi_slopes=True, query_offset=[50, -10]),
    "bias_shared_by_batch": attention(256, 384, (4, 4), batch=(3,), bias=bias("1nts", BF16)),
    "bias_shared_by_heads": attention(271, 301, d=128, **CAUSAL, bias=bias("b1ts", FP16, hidden=0.3)),
    "bias_by_query": attention(200, 270, bias=bias("bnt1"), sinks=True),
    "bias_as_padding": attention(200, 270, **CAUSAL, bias=bias("b11s", hidden=0.6, fill=-1e9), wanted=("query", "key")),
    "mask": attention(271, 301, mask=mask("bnts")),
    "mask_of_whole_tiles": attention(600, 650, (2, 1), d=128, mask=mask("b1ts", 0.5, block=200), **WITH_LSE),
    "dropout": attention(270, 300, dropout_rate=0.3),
    "dropout_packed_causal_sinks": attention(390, d=128, **CAUSAL, segment_ids=segments(2), sinks=True,
                                             dropout_rate=0.1, dropout_rng="1n"),
    "everything_head_256_reproducible": everything(200, 270, d=256, dtype=FP16, reproducible=True),
}

FLOAT32 = {
    "float32_highest": attention(300, d=128, dtype=FP32, **CAUSAL, precision="highest"),
    "float32_window_sinks": attention(400, heads=(3, 1), d=40, dtype=FP32, local_window_size=(127, 0), sinks=True),
    "float32_head_256": attention(150, 200, d=256, dtype=FP32, key_value_seq_lengths=[200, 131]),
    "float32_everything": everything(200, 270, dtype=FP32),
    "float32_decode": attention(1, 1500, dtype=FP32, **DECODE, key_value_seq_lengths=[1500, 700], sinks=True),
}

DECODING = {
    "decode": attention(1, 2100, (8, 2), d=128, batch=(3,), wanted=()),
    "decode_split": attention(1, 20011, (8, 1), batch=(1,), **DECODE, sinks=True, **WITH_LSE),
    "decode_lengths": attention(4, 2100, (7, 1), batch=(5,), **DECODE, key_value_seq_lengths=[2100, 1025, 3, 0, 128],
                                dtype=FP16, **WITH_LSE),
    "decode_window": attention(3, 3000, (8, 1), batch=(3,), **DECODE, key_value_seq_lengths=[2999, 60, 1300],
                               local_window_size=(127, 0), sinks=True),
    "decode_16_queries": attention(16, 1500, (16, 2), d=128, **DECODE, **lengths([16, 5], [1500, 777]), softcap=2.0,
                                   alibi_slopes=True),
    "decode_mask": attention(1, 1500, (3, 3), d=256, wanted=(), mask=mask("b11s", 0.5, block=170)),
    "decode_gradients": attention(2, 1100, (6, 2), d=96, **CAUSAL, query_offset=[900, 40], sinks=True,
                                  bias=bias("1n1s")),
    "paged_size_1": pages(2, [300, 45], 1),
    "paged_size_7_options": pages(5, [900, 4, 333], 7, heads=(6, 2), query_seq_lengths=[5, 2, 0], softcap=3.0,
                                  alibi_slopes=True, local_window_size=(200, 0), dtype=FP16, scale=0.2),
    "paged_size_256": pages(1, [1024, 1025], 256, d=192, dv=128, is_causal=False),
    "paged_prefill": pages(270, [700, 270, 100], 48, d=128, query_seq_lengths=[270, 270, 33], sinks=True, **WITH_LSE),
    "paged_float32": pages(3, [500, 77], 16, d=40, dtype=FP32),
}

# fmt: on

CASES = ESSENTIAL | SHAPES | POSITIONS | SCORES | FLOAT32 | DECODING
