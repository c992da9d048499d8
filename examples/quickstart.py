"""Compile a pretrained text classifier with rocmfx, and see what was replaced and why."""

import argparse
import collections
import copy
import sys

import torch
import transformers

import rocmfx
from rocmfx import accuracy, bench

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = ["One line made my model faster, and told me why.", "What a dreadful wait."]

# The ops that stay with Inductor then go to PyTorch's own CPU kernels, and no C++ is built.
NO_CPP = {"fallback_by_default": True, "cpp.vec_isa_ok": False}


def say(text: str) -> None:
    print(f"* {text}", file=sys.stderr, flush=True)


def load(name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor, bool]:
    """The model, a padded batch of tokens with its mask, and whether the weights are real."""
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        print(f"{name} could not be loaded ({type(error).__name__}), so the weights are random.")
        config = transformers.DistilBertConfig(n_layers=2)
        mask = (torch.arange(14) < torch.tensor([[14], [7]])).long()
        tokens = torch.randint(config.vocab_size, mask.shape)
        return transformers.DistilBertForSequenceClassification(config), tokens, mask, False
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return model, batch["input_ids"], batch["attention_mask"], True


def emulating(model: torch.nn.Module, target: str, everywhere: bool) -> dict:
    """Options for running the kernels' source on the CPU, which takes seconds for each layer."""
    known = torch._inductor.list_options()
    inductor = {name: value for name, value in NO_CPP.items() if name in known}
    options = {"emulate": target, "select": "force", "strict": True, "inductor": inductor}
    stacks = {name: len(x) for name, x in model.named_modules() if type(x) is torch.nn.ModuleList}
    if everywhere or not stacks:
        say(
            "Compiling with every kernel forced. Their source runs on the CPU, for a minute or more"
        )
        return options
    say("Compiling with our kernels forced in the first layer's attention (--everywhere for all)")
    return options | {"linear": False, "exclude": [f"{max(stacks, key=stacks.get)}.[1-9]*"]}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a text classifier's name or folder")
    parser.add_argument("--target", default="mi300x", help="what to emulate if there is no GPU")
    parser.add_argument("--everywhere", action="store_true", help="emulate every layer, slowly")
    given = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    say(f"Loading {given.model}")
    model, tokens, mask, is_pretrained = load(given.model)
    model, inputs = model.to(device, torch.bfloat16).eval(), (tokens.to(device), mask.to(device))
    if device == "cuda":
        options = {"mode": "reduce-overhead"}
        say(f"Compiling on {torch.cuda.get_device_name()}, and timing each candidate kernel")
    else:
        say(f"No GPU, so working out what {given.target} would get")
        print(f"\n{rocmfx.explain(model, *inputs, target=given.target)}\n", flush=True)
        options = emulating(model, given.target, given.everywhere)

    logits = torch.compile(model, backend="rocmfx", options=options)(*inputs).logits.clone()

    report = rocmfx.report()
    ran = collections.Counter(x.kernel for x in report.decisions if x.kernel)
    places = ", ".join(f"{kernel} in {count}" for kernel, count in ran.items())
    print(f"\n{report}\n" if device == "cuda" else f"\nPlaces emulated: {places or 'none'}")
    eager, precise = model(*inputs).logits, copy.deepcopy(model).float()(*inputs).logits
    print(f"Relative error against eager: {accuracy.error(logits, eager):.1e}")
    ours, theirs = (accuracy.error(x, precise) for x in (logits, eager))
    print(f"Against fp32: rocmfx {ours:.1e}, eager {theirs:.1e}")
    if is_pretrained:
        for sentence, label in zip(SENTENCES, logits.argmax(-1).tolist()):
            print(f"{model.config.id2label[label]}: {sentence}")
    if device == "cuda":
        say("Timing eager, Inductor and rocmfx")
        print(bench.compare("\nTimings", model, inputs, mode=options["mode"]))


if __name__ == "__main__":
    main()
