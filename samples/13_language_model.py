"""A Hugging Face language model on quantised weights, in each format beside bfloat16.

    python -m samples.13_language_model [MODEL] [--formats NAME ...]

MODEL is any causal model, by its name on Hugging Face or its folder. Needs torch and transformers.
"""

import argparse
import copy

import torch
import transformers

import devkit as dk

from .course import ON_GPU

FORMATS = {
    "MXFP8": {"format": "e4m3"},
    "block-FP8": {"format": "e4m3", "block": (128, 128)},
    "NVFP4": {"format": "nvfp4"},
    "MXFP4": {"format": "e2m1"},
}
TEXT = (
    "A graphics card spends most of its time waiting for memory. The fewer bytes a program "
    "moves, the sooner it is done, and so the weights of a large model are often stored in eight "
    "bits or even in four. Each small block of numbers then shares one scale, which keeps the "
    "large values from drowning the small ones. The model that results is a little less sure of "
    "the next word, but it fits on a smaller card, and it answers sooner than it did before."
)


def perplexity(model, ids):
    return model(ids, labels=ids).loss.exp().item()


def mebibytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers())) / 2**20


def microseconds(model, ids):
    """Time a forward pass in a CUDA graph, as a server would run it."""
    mask = torch.ones(1, 1, *ids.shape[1:] * 2, dtype=torch.bool, device=ids.device).tril()
    model(ids, attention_mask=mask, use_cache=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(ids, attention_mask=mask, use_cache=False)
    return dk.benchmark(graph.replay).median * 1e6


def report(name, model, tokenizer, ids):
    """Print one format's figures, and how it continues the text. The emulator is not timed."""
    found, prompt = perplexity(model, ids), ids[:, :4]
    times = (
        f"{microseconds(model, ids[:, :n]):6.0f} us for {n}" for n in (1, ids.shape[1]) * ON_GPU
    )
    print(f"{name:<10} perplexity {found:6.1f}", f"{mebibytes(model):6.0f} MiB", *times, sep=", ")
    options = {"do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=16 if ON_GPU else 1,
        **options,
    )
    print(f"{'':<10} {tokenizer.decode(tokens[0])!r}")
    return found


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options, device = parser.parse_args(), "cuda" if ON_GPU else "cpu"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{options.model}: {str(error).splitlines()[0]}\n")

    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, : 128 if ON_GPU else 16].to(device)
    exact = report("bfloat16", model.to(device), tokenizer, ids)
    for name in options.formats:
        converted = dk.torch.convert(copy.deepcopy(model), **FORMATS[name])
        assert report(name, converted, tokenizer, ids) < 3 * exact
    print("The result is right.")


if __name__ == "__main__":
    main()
