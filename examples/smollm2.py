"""Answers a question with SmolLM2-135M-Instruct (Hugging Face, Apache-2.0), run on `examples.decoder`.

python -m examples.smollm2 "What is the capital of France?"
"""

import argparse
import json
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

from examples.decoder import Config, Decoder, generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = "<|im_end|>"

_CHECKPOINT_NAMES = {
    "embed": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def load_model(implementation: str | None = None) -> Decoder:
    """The pretrained model in float32. The first call downloads 270 MB."""
    settings = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    config = Config(
        vocabulary=settings["vocab_size"],
        features=settings["hidden_size"],
        hidden_features=settings["intermediate_size"],
        layers=settings["num_hidden_layers"],
        heads=settings["num_attention_heads"],
        kv_heads=settings["num_key_value_heads"],
        rope_base=settings["rope_theta"],
        norm_epsilon=settings["rms_norm_eps"],
        implementation=implementation,
    )
    checkpoint = load_file(hf_hub_download(MODEL, "model.safetensors"))
    graph, parameters = nnx.split(nnx.eval_shape(lambda: Decoder(config, nnx.Rngs(0))))
    for (*modules, kind), parameter in nnx.to_flat_state(parameters):
        path = ".".join(_CHECKPOINT_NAMES.get(str(module), str(module)) for module in modules)
        weight = checkpoint.pop(f"model.{path}.weight")
        if kind == "kernel":
            weight = weight.T  # PyTorch puts the outputs first
        parameter.set_value(weight.reshape(parameter.shape).astype(jnp.float32))
    return nnx.merge(graph, parameters)


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def chat_prompt(tokenizer: Tokenizer, question: str) -> list[int]:
    """The tokens of a user's turn and of the start of the assistant's."""
    return tokenizer.encode(f"<|im_start|>user\n{question}{END_OF_TURN}\n<|im_start|>assistant\n").ids


def answer(model: Decoder, tokenizer: Tokenizer, question: str, max_tokens: int = 64) -> str:
    tokens = generate(model, jnp.array([chat_prompt(tokenizer, question)]), max_tokens)
    return tokenizer.decode(tokens[0].tolist(), skip_special_tokens=False).split(END_OF_TURN)[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a question with SmolLM2-135M-Instruct.")
    parser.add_argument("question")
    print(answer(load_model(), load_tokenizer(), parser.parse_args().question))
