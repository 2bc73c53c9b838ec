"""The calls that `jaxflash bench` times."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: str = "bfloat16"
    causal: bool = True
    window: int | None = None  # how many keys a query sees, its own included
    documents: int | None = None  # of random lengths, packed into a batch of one and told apart by segment ids
    bias: bool = False  # [1, N, T, S], with its gradient
    mask: str | None = None  # random: "keys" is [B, 1, 1, S], and "pairs" [B, 1, T, S]
    decode: bool = False  # one query at the end of the keys; forward only
    value_size: int | None = None  # if not the head size
    softcap: float | None = None
    alibi: bool = False
    dropout: float = 0.0
    # Names in functions.py. A `mask_mod` says all that is visible, so `causal` then concerns only `plain`.
    score_mod: str | None = None
    mask_mod: str | None = None
    # "jvp" times the tangent, and in both passes the gradient through it. "hvp" times the tangent of the gradient.
    derivative: str | None = None
    fp8: bool = False  # query, key and value are in e4m3, quantised beforehand; forward only

    # These change how jaxflash alone is called. Its peers do the same attention without them.
    sinks: bool = False
    varlen: bool = False  # the batch goes to `attention_varlen` as one packed array
    page_size: int | None = None
    reproducible: bool = False

    control: bool = False  # whether to time `plain` too
    draw: str | None = None  # the random draw that it comes from

    @property
    def queries(self) -> int:
        return 1 if self.decode else self.tokens

    @property
    def output_size(self) -> int:
        return self.value_size or self.head_size

    def has(self, passes: str) -> bool:
        return self.derivative != "hvp" if passes == "forward" else not (self.decode or self.fp8)

    @property
    def plain(self) -> "Case":
        """The same shape, without the options whose cost a row can show."""
        unchanged_scores = dataclasses.replace(self, softcap=None, alibi=False, dropout=0.0, derivative=None)
        unchanged_scores = dataclasses.replace(unchanged_scores, score_mod=None, mask_mod=None, fp8=False)
        return dataclasses.replace(unchanged_scores, sinks=False, varlen=False, page_size=None, reproducible=False)

    def __str__(self) -> str:
        features = {
            f"values of {self.value_size}": self.value_size,
            "one query": self.decode,
            "causal": self.causal and not self.mask_mod,
            f"window {self.window}": self.window,
            f"{self.documents} documents": self.documents,
            "bias": self.bias,
            f"mask of {self.mask}": self.mask,
            f"softcap {self.softcap}": self.softcap,
            "ALiBi": self.alibi,
            f"dropout {self.dropout}": self.dropout,
            f"score_mod {self.score_mod}": self.score_mod,
            f"mask_mod {self.mask_mod}": self.mask_mod,
            "sinks": self.sinks,
            "varlen": self.varlen,
            f"pages of {self.page_size}": self.page_size,
            "reproducible": self.reproducible,
            f"{self.derivative}": self.derivative,
        }
        size = f"{self.batch} x {self.tokens} tokens, {self.heads}/{self.kv_heads} heads of {self.head_size}"
        dtype = "float8_e4m3fn" if self.fp8 else self.dtype
        return ", ".join([size, dtype, *(text for text, is_on in features.items() if is_on)])


@dataclass(frozen=True)
class Step(Case):
    """One call over shuffled pages. With a `value_size`, the values lie in the keys."""

    new_tokens: int = 1  # of each of the `batch` sequences
    others: tuple[int, int, int] | None = None  # more sequences: how many, their new tokens and their keys
    ragged: bool = False  # sends even like sequences to `ragged_paged_attention`
    page: int = 16
    layout: str = "NHD"
    cache: str | None = None  # an 8-bit dtype
    batch_invariant: bool = False
    # What `control` is. "dense": `attention` on the same keys. "paged": a plain `paged_attention` for each group of
    # sequences. "copy": a copy that moves as many bytes as the cache has.
    baseline: str = "paged"
    control: bool = True

    @property
    def is_ragged(self) -> bool:
        return self.ragged or self.others is not None

    @property
    def groups(self) -> list[tuple[int, int, int]]:
        """Like `others`, for all sequences. None is longer than `tokens`."""
        groups = [(self.batch, self.new_tokens, self.tokens), *filter(None, [self.others])]
        return [(count, min(queries, keys, self.tokens), min(keys, self.tokens)) for count, queries, keys in groups]

    def has(self, passes: str) -> bool:
        return passes == "forward"

    def __str__(self) -> str:
        sizes = " and ".join(f"{count} x {queries} queries on {keys} keys" for count, queries, keys in self.groups)
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        features = (f"values of {self.value_size}" if self.value_size else "", "invariant" * self.batch_invariant)
        sizes = "ragged, " * self.is_ragged + sizes
        pages = f"{self.layout} pages of {self.page}"
        return ", ".join(
            [sizes, heads, self.cache or self.dtype, pages, *filter(None, features), f"control: {self.baseline}"]
        )


GPU = [
    Case("oss-tp1", 1, 8192, 64, 8, 64, sinks=True),
    Case("oss-tp8", 1, 8192, 8, 1, 64, sinks=True),
    Case("oss-window", 1, 8192, 64, 8, 64, sinks=True, window=128),
    Case("oss-packed", 8, 8192, 64, 8, 64, sinks=True, varlen=True),
    Case("llama", 2, 8192, 32, 8, 128),
    Case("qwen", 3, 3000, 28, 4, 128),
    Case("long", 1, 32768, 16, 4, 128),
    Case("full-64", 2, 8192, 32, 32, 64, causal=False),
    Case("full-128", 2, 8192, 16, 16, 128, causal=False),
    Case("gpt2", 16, 1024, 12, 12, 64),
    Case("d256", 2, 8192, 8, 8, 256),
    Case("mla-train", 1, 8192, 32, 32, 192, value_size=128),
    Case("packed", 1, 32768, 32, 8, 128, documents=16),
    Case("bias", 4, 2048, 16, 16, 64, causal=False, bias=True),
    Case("swin", 4096, 64, 4, 4, 32, causal=False, bias=True),
    Case("alphafold", 384, 384, 4, 4, 32, causal=False, bias=True, mask="keys"),
    Case("fp32", 4, 2048, 16, 16, 64, "float32"),
    Case("decode", 32, 8192, 32, 8, 128, causal=False, decode=True),
    Case("decode-1", 1, 131072, 64, 8, 64, causal=False, decode=True),
]

OPTIONS = [
    Case("softcap-128", 1, 8192, 32, 16, 128, softcap=50, control=True),
    Case("softcap-256", 1, 8192, 16, 8, 256, softcap=50, control=True),
    Case("alibi", 2, 4096, 32, 32, 128, alibi=True, control=True),
    Case("dropout-gpt", 4, 4096, 16, 16, 128, dropout=0.1, control=True),
    Case("dropout-bert", 64, 512, 12, 12, 64, causal=False, dropout=0.1, control=True),
    Case("d512", 1, 8192, 8, 2, 512),
]

FUNCTIONS = [
    Case("alibi-function", 2, 4096, 32, 32, 128, score_mod="alibi", control=True),
    Case("t5-table", 2, 4096, 12, 12, 64, causal=False, score_mod="table", control=True),
    Case("mask-causal", 2, 8192, 32, 8, 128, mask_mod="causal", control=True),
    Case("mask-prefix", 2, 8192, 16, 4, 128, mask_mod="prefix", control=True),
    Case("mask-chunked", 1, 32768, 16, 4, 128, mask_mod="chunks"),
    Case("mask-2d", 2, 16384, 16, 16, 64, mask_mod="neighbours"),
]

FP8 = [
    dataclasses.replace(case, name=f"fp8-{case.name}", fp8=True, control=True)
    for case in GPU
    if case.name in ("llama", "full-128", "d256")
]

DERIVATIVES = [
    Case(name + "-causal" * causal, 1, 8192, 24, 24, 128, causal=causal, derivative=name, control=True)
    for name in ("jvp", "hvp")
    for causal in (False, True)
]

SERVING: list[Case] = [
    *(
        Step(f"paged-prefill-{page}", 4, 8192, 32, 8, 128, new_tokens=2048, page=page, baseline="dense")
        for page in (16, 128)
    ),
    Step("paged-chunk", 1, 131072, 32, 8, 128, new_tokens=64, baseline="dense"),
    Step("paged-speculative", 32, 8192, 64, 8, 128, new_tokens=4, baseline="dense"),
    Step("paged-decode", 64, 4096, 32, 8, 128, baseline="dense"),
    *(
        Step(f"paged-decode-{layout}", 64, 4096, 32, 8, 128, layout=layout)
        for layout in ("HND", "head_major", "interleaved", "stacked")
    ),
    Step("mixed", 31, 8192, 32, 8, 128, others=(1, 481, 8192)),
    Step("skewed", 1, 131072, 32, 8, 128, others=(511, 1, 256), baseline="copy"),
    Step("ragged-prefill", 4, 8192, 32, 8, 128, new_tokens=2048, ragged=True),
    Step("ragged-decode", 64, 4096, 32, 8, 128, ragged=True),
    Step("ragged-fp8", 64, 4096, 32, 8, 128, ragged=True, cache="float8_e4m3fn"),
    Step("cache-fp8", 64, 4096, 32, 8, 128, cache="float8_e4m3fn"),
    Step("cache-int8", 64, 4096, 32, 8, 128, cache="int8"),
    Step("prefill-fp8", 4, 8192, 32, 8, 128, new_tokens=2048, cache="float8_e4m3fn"),
    Step("invariant-decode", 64, 4096, 32, 8, 128, batch_invariant=True),
    Step("invariant-prefill", 4, 8192, 32, 8, 128, new_tokens=2048, batch_invariant=True),
    *(
        Step(f"latent-{heads}", 64, 8192, heads, 1, 576, value_size=512, page=64, baseline="copy")
        for heads in (16, 128)
    ),
]

CPU = [
    Case("cpu-gpt2", 2, 1024, 12, 12, 64, "float32"),
    Case("cpu-oss", 1, 4096, 8, 1, 64, "float32"),
    Case("cpu-llama", 1, 2048, 8, 2, 128, "float32"),
    Case("cpu-t5-table", 2, 1024, 12, 12, 64, "float32", causal=False, score_mod="table", control=True),
]

SWEEP = [
    *(
        Case(f"tokens-{tokens}-d{size}", max(1, 16384 // tokens), tokens, 16, 4, size)
        for size in (64, 128)
        for tokens in (512, 1500, 4098, 20000, 65536)  # JAX cannot differentiate cuDNN at odd lengths
    ),
    *(
        Case(f"noncausal-{tokens}-d{size}", 16384 // tokens, tokens, 16, 4, size, causal=False)
        for size in (64, 128)
        for tokens in (512, 3000)
    ),
    *(
        Case(f"group-{group}-d{size}", 2, 4096, 4 * group, 4, size)
        for group, size in ((1, 128), (2, 64), (3, 64), (5, 128), (7, 128), (8, 64))
    ),
    *(
        Case(f"window-{window}-d{size}", 1, 16384, 32, 8, size, window=window)
        for window, size in ((128, 128), (256, 64), (512, 64), (1024, 128), (4096, 64), (4096, 128))
    ),
    *(Case(f"documents-64-d{size}", 1, 16384, 16, 4, size, documents=64) for size in (64, 128)),
    Case("cost-sinks", 1, 8192, 64, 8, 64, sinks=True, control=True),
    Case("cost-reproducible-d64", 1, 8192, 64, 8, 64, reproducible=True, control=True),
    Case("cost-reproducible-d128", 2, 8192, 32, 8, 128, reproducible=True, control=True),
    Case("cost-pages-16", 32, 8192, 32, 8, 128, causal=False, decode=True, page_size=16, control=True),
    *(
        Case(f"decode-window-{keys}", 8, keys, 64, 8, 64, decode=True, window=128, sinks=True)
        for keys in (1024, 131072)
    ),
]

TABLES = {
    "gpu": GPU,
    "options": OPTIONS,
    "functions": FUNCTIONS,
    "fp8": FP8,
    "derivatives": DERIVATIVES,
    "serving": SERVING,
    "cpu": CPU,
    "sweep": SWEEP,
}
