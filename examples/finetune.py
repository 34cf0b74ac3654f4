"""Fine-tune any causal language model on a text file. Run it alone, or split it with `torchrun --nproc-per-node N`.

Run it again and it goes on from its last checkpoint. If one process dies, start that one again: the others wait for it.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorlink as tl
from tensorlink.pipeline import split

MICRO_BATCHES, LENGTH = 4, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own help topics)")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--replicas", type=int, default=1, help="copies of the pipeline, which share the processes")
parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
parser.add_argument("--output", type=Path, default="finetuned", help="a folder for the model and the run's checkpoint")
args = parser.parse_args()
if args.save_every < 1:
    parser.error("--save-every must be at least 1")
try:
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = tokenizer(text, return_tensors="pt", verbose=False)["input_ids"]
rows = [row for row in ids.split(LENGTH, dim=1) if row.numel() > 1]
if not rows:
    parser.error("the text is too short: it needs two tokens or more")
with torch.device("meta"):  # each process will load only its own share
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)


def micro_batches(step, replica):
    """They depend on nothing else, so a run that goes back to a checkpoint sees the same ones again."""
    chosen = random.Random(f"{step} {replica}").choices(rows, k=MICRO_BATCHES)
    return [{"input_ids": row, "labels": row} for row in chosen]


def train(stage, optimizer, bar):
    start = stage.load(args.output / "run", missing_ok=True, optimizer=optimizer)
    bar.update(start - bar.n)
    for step in range(start, args.steps):
        if step % args.save_every == 0:
            stage.save(args.output / "run", optimizer=optimizer)
        optimizer.zero_grad()
        loss = stage.step(micro_batches(step, stage.replica))
        stage.clip_grad_norm_(1.0)
        optimizer.step()
        if loss is not None:
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        bar.update()
    stage.save(args.output / "run", optimizer=optimizer)
    stage.save_pretrained(args.output)


with tl.GroupClient() as client:
    stage = split(model, client, replicas=args.replicas, checkpoint=args.model, seed=0)
    optimizer = torch.optim.AdamW(stage.parameters(), lr=5e-5)
    reports = stage.index == stage.num_stages - 1 and stage.replica == 0  # a last stage has the loss
    if reports:
        print(stage.plan, flush=True)
        tokenizer.save_pretrained(args.output)

    model.train()
    with tqdm(total=args.steps, unit="step", disable=not reports) as bar:
        while True:
            try:
                train(stage, optimizer, bar)
                break
            except tl.PeerLost as lost:
                if reports:
                    bar.write(f"{lost}\nwaiting for its replacement, to go on from the last checkpoint")

    model.eval()
    if stage.replica == 0:
        sample = stage.generate(rows[0][:, :8], max_new_tokens=40, do_sample=True, pad_token_id=tokenizer.eos_token_id)
    if reports:
        print(f"sample: {tokenizer.decode(sample[0])}")
        print(f"saved to {args.output}; load it with AutoModelForCausalLM.from_pretrained")
