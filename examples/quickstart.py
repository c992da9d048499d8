"""Compile a pretrained text classifier with rocmfx, and see what was replaced and why."""

import argparse
import copy

import torch
import transformers

import rocmfx
from rocmfx import accuracy, bench

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = ["One line made my model faster, and told me why.", "What a dreadful wait."]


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


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a text classifier's name or folder")
    parser.add_argument("--target", default="mi300x", help="what to emulate if there is no GPU")
    given = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, tokens, mask, is_pretrained = load(given.model)
    model, inputs = model.to(device, torch.bfloat16).eval(), (tokens.to(device), mask.to(device))
    if device == "cuda":
        options = {"mode": "reduce-overhead"}
        print(f"Compiling on {torch.cuda.get_device_name()}, and timing each candidate kernel.")
    else:
        options = {"emulate": given.target, "select": "force"}
        print(f"No GPU, so emulating {given.target}: the kernels' source runs on the CPU, slowly.")

    logits = torch.compile(model, backend="rocmfx", options=options)(*inputs).logits.clone()

    print(f"\n{rocmfx.report()}\n")
    eager, precise = model(*inputs).logits, copy.deepcopy(model).float()(*inputs).logits
    print(f"Relative error against eager: {accuracy.error(logits, eager):.1e}")
    ours, theirs = (accuracy.error(x, precise) for x in (logits, eager))
    print(f"Against fp32: rocmfx {ours:.1e}, eager {theirs:.1e}")
    if is_pretrained:
        for sentence, label in zip(SENTENCES, logits.argmax(-1).tolist()):
            print(f"{model.config.id2label[label]}: {sentence}")
    if device == "cuda":
        print(bench.compare("\nTimings", model, inputs, mode=options["mode"]))


if __name__ == "__main__":
    main()
