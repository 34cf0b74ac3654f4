"""Fine-tune any causal language model on a text file. Run it alone, or split it with `torchrun --nproc-per-node N`."""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorlink as tl
from tensorlink.pipeline import split

MICRO_BATCHES, LENGTH = 4, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own help topics)")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="finetuned", help="the checkpoint's folder")
args = parser.parse_args()
try:
    text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
except (OSError, UnicodeDecodeError) as error:
    parser.error(str(error))

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
rows = [row for row in ids.split(LENGTH, dim=1) if row.numel() > 1]
if not rows:
    parser.error("the text is too short: it needs two tokens or more")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

with tl.GroupClient() as client:
    stage = split(model.train(), client, seed=0)
    optimizer = torch.optim.AdamW(stage.parameters(), lr=5e-5)
    is_last = stage.index == stage.num_stages - 1
    if is_last:
        print(stage.plan, flush=True)

    for _ in (bar := trange(args.steps, unit="step", disable=not is_last)):
        optimizer.zero_grad()
        loss = stage.step([{"input_ids": row, "labels": row} for row in random.choices(rows, k=MICRO_BATCHES)])
        stage.clip_grad_norm_(1.0)
        optimizer.step()
        if is_last:
            bar.set_postfix(loss=f"{loss:.4f}")

    model.eval()
    sample = stage.generate(rows[0][:, :8], max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id)
    stage.save_pretrained(args.output)
    if is_last:
        tokenizer.save_pretrained(args.output)
        print(f"sample: {tokenizer.decode(sample[0])}")
        print(f"saved to {args.output}; load it with AutoModelForCausalLM.from_pretrained")
