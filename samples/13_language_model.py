"""A GPT-2 whose MLP blocks run on a fused LayerNorm, MXFP8 matmuls and GELU.

    python -m samples.13_language_model [MODEL]

MODEL is a name on Hugging Face or a folder, of the GPT-2 family. Needs torch and transformers.
"""

import argparse
import copy

import torch
import transformers

import devkit as dk

from .course import ON_GPU

TEXT = (
    "A graphics card spends most of its time waiting for memory. The fewer bytes a program "
    "moves, the sooner it is done, and so the weights of a large model are stored in eight bits."
)


class FusedMLP(torch.nn.Module):
    """Takes the place of a block's second norm and its MLP, with weights in MXFP8."""

    def __init__(self, block, activations):
        super().__init__()
        self.norm, up, down = block.ln_2, block.mlp.c_fc, block.mlp.c_proj
        self.up, self.down = (dk.mx.quantize(layer.weight, axis=0) for layer in (up, down))
        self.after_up, self.after_down = dk.bias(up.bias) | dk.gelu_tanh_fast, dk.bias(down.bias)
        self.inner = activations

    def forward(self, x):
        rows, norm = x.flatten(0, -2), self.norm
        normed = dk.layer_norm(rows, norm.weight, norm.bias, eps=norm.eps, dtype=self.inner)
        hidden = dk.matmul(normed, self.up, self.after_up, dtype=self.inner)
        return dk.matmul(hidden, self.down, self.after_down, dtype=x.dtype).view(x.shape)


def fused(model, activations):
    model = copy.deepcopy(model)
    for block in model.transformer.h:
        block.mlp, block.ln_2 = FusedMLP(block, activations), torch.nn.Identity()
    return model


def compare_logits(name, logits, exact):
    error = ((logits.float() - exact).norm() / exact.norm()).item()
    agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean().item()
    print(f"{name:<14} relative error of the logits {error:.4f}, top-1 agreement {agreement:.0%}")
    return error


def mlp_blocks(model):
    def run(x):
        for block in model.transformer.h:
            x = block.mlp(block.ln_2(x))
        return x

    return run


def weight_bytes(model):
    mlps = [block.mlp for block in model.transformer.h]
    if isinstance(mlps[0], FusedMLP):
        return sum(q.data.nbytes + q.scales.nbytes for mlp in mlps for q in (mlp.up, mlp.down))
    return sum(mlp.c_fc.weight.nbytes + mlp.c_proj.weight.nbytes for mlp in mlps)


def compare_speed(original, ours, tokens):
    """Measure all the MLP blocks in a CUDA graph, as a server would run them."""
    x = torch.randn(tokens, original.config.n_embd, device="cuda", dtype=original.dtype)
    print(f"The MLP blocks on {tokens} tokens:")
    for name, model, run in [
        *((name, model, mlp_blocks(model)) for name, model in ours.items()),
        ("torch", original, mlp_blocks(original)),
        ("torch.compile", original, torch.compile(mlp_blocks(original), dynamic=False)),
    ]:
        run(x)
        torch.cuda.reset_peak_memory_stats()
        run(x)
        working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run(x)
        time, weights = dk.benchmark(graph.replay).median, weight_bytes(model)
        memory = f"{weights >> 20} MiB of weights, {working / 2**20:.1f} of activations"
        print(f"  {name:<14} {time * 1e6:8.1f} us, {memory}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    name, device = parser.parse_args().model, "cuda" if ON_GPU else "cpu"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{name}: {str(error).splitlines()[0]}\n")
    if model.config.model_type != "gpt2" or "gelu" not in model.config.activation_function:
        parser.exit(2, f"{name} is not a GPT-2 with GELU\n")

    ids = tokens.input_ids[:, :32].to(device)
    exact = model.to(device)(ids).logits
    model.bfloat16()
    # Hopper has no MX instructions, so MX activations only cost time there.
    ours = {"MXFP8 weights": fused(model, model.dtype), "all in MXFP8": fused(model, dk.mx.DType())}
    compare_logits("bfloat16", model(ids).logits, exact)
    for name, variant in ours.items():
        assert compare_logits(name, variant(ids).logits, exact) < 0.1
    print("The result is right.")
    for count in (16, 8192) if ON_GPU else ():
        compare_speed(model, ours, count)


if __name__ == "__main__":
    main()
