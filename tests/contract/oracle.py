"""The contract in NumPy, with gradients worked out by hand. It shares no code with jaxflash."""

from dataclasses import dataclass

import numpy as np

HUGE = 1e6  # beside a bias of this size the contract asks for float32's rounding, which swallows the rest of the score


@dataclass(frozen=True)
class Geometry:
    visible: np.ndarray  # bool, broadcasts to [..., N, T, S]
    distance: np.ndarray  # p - j, broadcasts likewise


def _within_window(distance, arguments):
    window = arguments.get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = np.ones(distance.shape, bool)
    if arguments.get("is_causal"):
        visible &= distance >= 0
    if left is not None:
        visible &= distance <= left
    if right is not None:
        visible &= -distance <= right
    return visible


def dense_geometry(arguments):
    """What `attention` lets each query see."""
    *batch, queries, _, _ = arguments["query"].shape
    keys = arguments["key"].shape[-3]

    def per_entry(name, default):
        value = np.asarray(arguments.get(name, default), np.int64)
        return np.broadcast_to(value, batch or (1,)).reshape(*batch, 1, 1, 1)

    query_length = per_entry("query_seq_lengths", queries).clip(0, queries)
    key_length = per_entry("key_value_seq_lengths", keys).clip(0, keys)
    i, j = np.arange(queries)[:, None], np.arange(keys)
    position = i + per_entry("query_offset", 0)
    if arguments.get("align") == "bottom_right":
        position = position + key_length - query_length
    distance = position - j
    visible = _within_window(distance, arguments) & (i < query_length) & (j < key_length)
    if (ids := arguments.get("segment_ids")) is not None:
        query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
        query_ids, key_ids = query_ids[..., None, :, None], key_ids[..., None, None, :]
        visible = visible & (query_ids == key_ids) & (query_ids >= 0)
    return Geometry(visible & arguments.get("mask", True), distance)


def varlen_geometry(arguments):
    """What `attention_varlen` lets each query see."""
    shape = len(arguments["query"]), len(arguments["key"])
    visible, distance = np.zeros(shape, bool), np.zeros(shape, np.int64)
    query_starts = arguments["cu_seqlens_q"]
    key_starts = arguments.get("cu_seqlens_k", query_starts)
    for index in range(len(query_starts) - 1):
        block = slice(*query_starts[index : index + 2]), slice(*key_starts[index : index + 2])
        queries, keys = visible[block].shape
        shift = keys - queries if arguments.get("align") == "bottom_right" else 0
        distance[block] = np.arange(queries)[:, None] + shift - np.arange(keys)
        visible[block] = _within_window(distance[block], arguments)
    return Geometry(visible, distance)


def gather_pages(arguments):
    """The arguments of the `attention` call that equals a `paged_attention` call."""
    arguments = {"is_causal": True, "align": "bottom_right", **arguments}
    table = arguments.pop("page_table")
    for name in ("key", "value"):
        pages = arguments.pop(f"{name}_pages")
        arguments[name] = pages[table.clip(0, len(pages) - 1)].reshape(len(table), -1, *pages.shape[2:])
    return arguments


def _sum_to(shape, array):
    """Undoes a broadcast from `shape`."""
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _product(left, right):
    """`left @ right`. For one row NumPy would sum in lanes, which rounds several times less than jnp's product."""
    return (left.repeat(2, -2) @ right)[..., :1, :] if left.shape[-2] == 1 else left @ right


class Attention:
    """One evaluation: exact by default, and with a `dtype`, rounded wherever plain jnp attention in it rounds.

    `keep` is the dropout pattern, already divided by the share kept. Arrays are held as [..., N, tokens, size].
    """

    def __init__(self, arguments, geometry, keep=None, dtype=None):
        self.arguments, self.dtype = arguments, dtype
        self.real = np.float64 if dtype is None else np.float32
        self.group = arguments["query"].shape[-2] // arguments["key"].shape[-2]
        self.query = self._by_head(arguments["query"])
        self.key, self.value = (self._by_head(arguments[name]).repeat(self.group, -3) for name in ("key", "value"))
        self.scale = self.real(arguments.get("scale", self.query.shape[-1] ** -0.5))
        self.keep = self.real(1) if keep is None else keep.astype(self.real)
        self._softmax(self._scores(geometry))
        self.weights = self._round(self.probs * self.keep)
        self.out = _product(self.weights, self.value)

    def _load(self, array):
        array = np.asarray(array).astype(self.real)
        return np.where(np.isnan(array), 0, array)  # tests put NaN only where it must not matter

    def _by_head(self, array):
        return np.ascontiguousarray(self._load(array).swapaxes(-2, -3))

    def _round(self, array, dtype=None):
        return array if self.dtype is None else array.astype(dtype or self.dtype).astype(self.real)

    def _scores(self, geometry):
        self.dots = _product(self.query, self.key.mT)
        scores, self.cap_slope = self.scale * self.dots, self.real(1)
        if softcap := self.arguments.get("softcap"):
            capped = np.tanh(scores / softcap)
            scores, self.cap_slope = softcap * capped, 1 - capped**2
        if "alibi_slopes" in self.arguments:
            slopes = self._load(self.arguments["alibi_slopes"])[..., None, None]
            scores = scores - slopes * np.abs(geometry.distance).astype(self.real)
        if "bias" in self.arguments:
            scores = scores + self._load(self.arguments["bias"])
            scores = np.where(scores < -HUGE, scores.astype(np.float32), scores)
        return np.where(geometry.visible, scores, -np.inf)

    def _softmax(self, scores):
        sinks = self._load(self.arguments.get("sinks", -np.inf))[..., None, None]
        row_max = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
        is_empty = row_max == -np.inf
        shift = np.where(is_empty, 0, row_max)
        exponentials, sink_exponential = np.exp(scores - shift), np.exp(sinks - shift)
        total = np.where(is_empty, 1, exponentials.sum(-1, keepdims=True) + sink_exponential)
        self.probs, self.sink_probs = exponentials / total, sink_exponential / total
        self.lse, self.max_logit = row_max + np.log(total), scores.max((-2, -1), initial=-np.inf)

    def results(self, wanted=(), d_out=None, d_lse=None):
        """`out`, `lse`, `max_logit` and `d_<name>` for each wanted gradient, in the shapes that the caller sees."""
        results = {
            "out": self._round(self.out).swapaxes(-2, -3),
            "lse": self.lse[..., 0].mT,
            "max_logit": self.max_logit,
        }
        if wanted:
            d_out, d_lse, d_probs = self._cotangents(d_out, d_lse)
            delta = (self.probs * d_probs).sum(-1, keepdims=True) - d_lse
            gradients = self._gradients(wanted, d_out, self.probs * (d_probs - delta), -delta, lambda x: x, _sum_to)
            results |= {f"d_{name}": self._round(gradients[name], self.arguments[name].dtype) for name in wanted}
        return results

    def magnitudes(self, wanted=(), d_out=None, d_lse=None, *, independent_rows=False):
        """For each element of each result, the summed magnitudes of its terms.

        Over thousands of rows that sum would excuse any 16-bit gradient of a sink or a scale. With `independent_rows`
        it is capped by what independent rounding errors can add up to, which is stricter than the accuracy rule.
        """

        def sum_to(shape, terms):
            total = _sum_to(shape, terms)
            return np.minimum(total, 2 * np.sqrt(_sum_to(shape, terms**2))) if independent_rows else total

        magnitudes = {"out": (self.weights @ np.abs(self.value)).swapaxes(-2, -3)}
        if wanted:
            d_out, d_lse, d_probs = self._cotangents(d_out, d_lse)
            delta = np.abs(d_out * self.out).sum(-1, keepdims=True) + np.abs(d_lse)
            delta += (self.probs * np.abs(d_probs)).sum(-1, keepdims=True)
            gradients = self._gradients(wanted, d_out, self.probs * (np.abs(d_probs) + delta), delta, np.abs, sum_to)
            magnitudes |= {f"d_{name}": gradients[name] for name in wanted}
        return magnitudes

    def _cotangents(self, d_out, d_lse):
        d_out = self._by_head(d_out)
        d_lse = self.real(0) if d_lse is None else self._load(d_lse).mT[..., None]
        return d_out, d_lse, self._round(d_out @ self.value.mT) * self.keep

    def _gradients(self, wanted, d_out, d_scores, d_sink_rows, factor, sum_to):
        """The chain rule from the scores back, with `factor` applied to everything that multiplies them."""

        def over_group(array):
            *batch, heads, keys, size = array.shape
            return array.reshape(*batch, heads // self.group, self.group, keys, size).sum(-3).swapaxes(-2, -3)

        d_scaled = d_scores * self.cap_slope
        d_dots = d_scaled * factor(self.scale)
        formulas = {
            "query": lambda shape: (d_dots @ factor(self.key)).swapaxes(-2, -3),
            "key": lambda shape: over_group(d_dots.mT @ factor(self.query)),
            "value": lambda shape: over_group(self.weights.mT @ factor(d_out)),
            "bias": lambda shape: sum_to(shape, d_scores),
            "sinks": lambda shape: sum_to((*shape, 1, 1), self.sink_probs * d_sink_rows).reshape(shape),
            "scale": lambda shape: sum_to(shape, d_scaled * factor(self.dots)),
        }
        return {name: np.asarray(formulas[name](self.arguments[name].shape)) for name in wanted}
