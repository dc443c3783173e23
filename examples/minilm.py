"""Embeds sentences with all-MiniLM-L6-v2 through fusewright, and checks them against eager.

Needs `transformers`. The first run downloads the model.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import fusewright

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat sat on the mat.",
    "A kitten is resting on a rug.",
    "Fusing operations saves memory bandwidth.",
    "Merged kernels move fewer bytes to and from main memory.",
]
TOLERANCE = 1e-4
KERNELS_PER_LAYER = 5
"""Two norms, the activation, and two for attention over sentences this short."""
OTHER_KERNELS = 4
"""For the embeddings, the mask and the pooler."""


def embed(hidden: Tensor, mask: Tensor) -> Tensor:
    """The mean of each sentence's tokens, at unit length."""
    return F.normalize((hidden * mask[..., None]).sum(1), dim=1)


@torch.no_grad()
def main() -> int:
    model = AutoModel.from_pretrained(MODEL).eval()
    batch = dict(AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt"))

    compiled = torch.compile(model, backend="fusewright", fullgraph=True)
    hidden = compiled(**batch).last_hidden_state

    embeddings = embed(hidden, batch["attention_mask"])
    for sentence, similarities in zip(SENTENCES, embeddings @ embeddings.T, strict=True):
        print(*(f"{similarity:5.2f}" for similarity in similarities), "", sentence)

    report = fusewright.explain(model, **batch)
    error = (hidden - model(**batch).last_hidden_state).abs().max().item()
    print(f"\n{report}\n\nLargest difference from eager: {error:.1e}")
    allowed = KERNELS_PER_LAYER * model.config.num_hidden_layers + OTHER_KERNELS
    return (
        0 if error <= TOLERANCE and not report.fallbacks and len(report.kernels) <= allowed else 1
    )


if __name__ == "__main__":
    sys.exit(main())
