"""Continuous batching for `examples.decoder`: chunked prefill, shared prefixes, and requests that come and go.

python -m examples.engine "What is the capital of France?" "Name three fruits."
"""

import argparse
import collections
import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxflash
from examples.decoder import Decoder


class Batch(NamedTuple):
    """One step's work. Its shapes never change, so the step compiles once."""

    tokens: Any  # [token budget]: every sequence's new tokens, end to end
    positions: Any  # [token budget]
    page_table: Any  # [slots, pages of each]
    lengths: Any  # [slots]
    starts: Any  # [slots + 1]
    count: Any  # how many slots are in use


@functools.partial(jax.jit, static_argnames="graph", donate_argnames="pool")
def forward(graph: Any, blocks: Any, ends: Any, pool: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """The new pool, and the most likely token after each sequence's last one."""
    (embed, norm), where = ends, (batch.page_table, batch.lengths, batch.starts)

    def run_layer(state: tuple[jax.Array, jax.Array], numbered: Any) -> tuple[Any, None]:
        (x, pool), (layer, weights) = state, numbered
        block = nnx.merge(graph, weights)
        attention, normed = block.attention, block.attention_norm(x)
        query, key = (attention.position_encoding(f(normed), batch.positions) for f in (attention.query, attention.key))
        options = {"num_seqs": batch.count, "layout": "interleaved", "layer": layer}
        pool, _ = jaxflash.append_pages(pool, None, key, attention.value(normed), *where, **options)
        x += attention.out(jaxflash.ragged_paged_attention(query, pool, None, *where, **options))
        return (x + block.feed_forward(x), pool), None

    (x, pool), _ = jax.lax.scan(run_layer, (embed(batch.tokens), pool), (jnp.arange(len(pool)), blocks))
    return pool, embed.attend(norm(x[batch.starts[1:] - 1])).argmax(-1)


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer so far
    limit: int  # the most tokens that it may reach
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens have their keys in those pages


class Engine:
    def __init__(
        self,
        model: Decoder,
        stop_token: int | None = None,
        token_budget: int = 32,
        slots: int = 4,
        pages: int = 64,
        page_size: int = 16,
    ) -> None:
        config = model.config
        if config.window or config.use_sinks:
            raise ValueError("this engine serves Llama's attention, without a window or sinks")
        self.stop_token, self.token_budget, self.slots, self.page_size = stop_token, token_budget, slots, page_size
        blocks = jax.tree.map(lambda *weights: jnp.stack(weights), *map(nnx.state, model.blocks))
        self.forward = functools.partial(forward, nnx.graphdef(model.blocks[0]), blocks, (model.embed, model.norm))
        self.pool = jnp.zeros((config.layers, pages, page_size, 2 * config.kv_heads, config.features // config.heads))
        self.users = np.zeros(pages, int)  # how many requests hold each page
        self.full_pages: dict[tuple[int, ...], int] = {}  # by all the tokens up to their end
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []

    def submit(self, prompt: list[int], max_tokens: int) -> Request:
        request = Request(list(prompt), len(prompt) + max_tokens)
        if not (prompt and max_tokens > 0 and request.limit <= len(self.users) * self.page_size):
            raise ValueError(f"a request needs a prompt, an answer, and at most {len(self.users)} pages")
        self.waiting.append(request)
        return request

    def step(self) -> Batch:
        """Advances the running requests, and returns the batch that it ran."""
        while self.waiting and len(self.running) < self.slots and self._take_pages(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        # Decodes go first. Prompts share what is left of the budget, so a long one takes several steps.
        requests = sorted(self.running, key=lambda request: len(request.tokens) - request.cached)
        wanted = [len(request.tokens) - request.cached for request in requests]
        starts = np.minimum(np.cumsum([0, *wanted] + [0] * (self.slots - len(requests))), self.token_budget)
        (tokens, positions), lengths = np.zeros((2, self.token_budget), int), np.zeros(self.slots, int)
        table = np.zeros((self.slots, len(self.users)), int)
        for slot, request in enumerate(requests):
            rows = slice(starts[slot], starts[slot + 1])
            lengths[slot] = request.cached + rows.stop - rows.start
            tokens[rows] = request.tokens[request.cached : lengths[slot]]
            positions[rows] = np.arange(request.cached, lengths[slot])
            table[slot, : len(request.pages)] = request.pages

        batch = Batch(tokens, positions, table, lengths, starts, len(requests))
        self.pool, next_tokens = self.forward(self.pool, batch)
        for request, length, token in zip(requests, lengths.tolist(), next_tokens.tolist(), strict=False):
            self._advance(request, length, token)
        return batch

    def _take_pages(self, request: Request) -> bool:
        """Shares the pages of the longest cached prefix, and reserves the rest. Fails if too few are free."""
        shared = []
        for end in range(self.page_size, len(request.tokens), self.page_size):
            if (prefix := tuple(request.tokens[:end])) not in self.full_pages:
                break
            shared.append(self.full_pages[prefix])
        free, needed = np.flatnonzero(self.users == 0).tolist(), -(-request.limit // self.page_size) - len(shared)
        if needed > len(free):
            return False
        request.pages, request.cached = shared + free[:needed], len(shared) * self.page_size
        self.users[request.pages] += 1
        return True

    def _advance(self, request: Request, length: int, token: int) -> None:
        for page in range(request.cached // self.page_size, length // self.page_size):
            self.full_pages.setdefault(tuple(request.tokens[: (page + 1) * self.page_size]), request.pages[page])
        request.cached = length
        if length < len(request.tokens):
            return
        request.tokens.append(token)
        if token == self.stop_token or len(request.tokens) == request.limit:
            self.running = [other for other in self.running if other is not request]
            self.users[request.pages] -= 1
            self.full_pages = {prefix: page for prefix, page in self.full_pages.items() if self.users[page]}


if __name__ == "__main__":
    from examples import smollm2

    parser = argparse.ArgumentParser(description="Answer several questions at once with SmolLM2-135M-Instruct.")
    parser.add_argument("questions", nargs="+")
    questions, tokenizer = parser.parse_args().questions, smollm2.load_tokenizer()
    engine = Engine(smollm2.load_model(), tokenizer.token_to_id(smollm2.END_OF_TURN))
    requests = [engine.submit(smollm2.chat_prompt(tokenizer, question), 48) for question in questions]
    while engine.waiting or engine.running:
        engine.step()
    for request in requests:
        print(tokenizer.decode(request.tokens), end="\n\n")
