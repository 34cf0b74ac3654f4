"""Fine-tune distilgpt2 on a text file, through a pipeline of processes."""

import argparse
import multiprocessing
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import tensorlink as tl
from tensorlink.pipeline import Stage

MODEL, BLOCKS = "distilbert/distilgpt2", 6
MICRO_BATCHES, ROWS, MAX_TOKENS = 4, 2, 64
LEARNING_RATE, MAX_NORM, TOLERANCE = 5e-5, 1.0, 1e-4


class Part(nn.Module):
    """One stage's share of the blocks. The first has the embeddings too, and the last the head."""

    def __init__(self, model, index, count):
        super().__init__()
        gpt = model.transformer
        self.is_first, self.is_last = index == 0, index == count - 1
        self.blocks = gpt.h[BLOCKS * index // count : BLOCKS * (index + 1) // count]
        if self.is_first:
            self.tokens, self.positions, self.dropout = gpt.wte, gpt.wpe, gpt.drop
        if self.is_last:
            self.head = nn.Sequential(gpt.ln_f, model.lm_head)
        self.tied = gpt.wte.weight if self.is_first or self.is_last else None

    def forward(self, x, mask):
        length = mask.shape[1]
        if self.is_first:
            x = self.dropout(self.tokens(x) + self.positions(torch.arange(length)))
        visible = torch.ones(length, length).tril().bool() & mask[:, None, None, :].bool()
        for block in self.blocks:
            x = block(x, attention_mask=torch.where(visible, 0.0, torch.finfo(x.dtype).min))
        return self.head(x) if self.is_last else (x, mask)


def load_model(args):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL).train(not args.check)


def make_steps(text, tokenizer, count):
    """For each step, its micro-batches of (ids, mask). Each is padded to its own longest row."""
    paragraphs = tokenizer([" ".join(each.split()) for each in re.split(r"\n\s*\n", text)])["input_ids"]
    rows = [ids[i : i + MAX_TOKENS] for ids in paragraphs for i in range(0, len(ids) - 1, MAX_TOKENS)]
    if not rows:
        raise SystemExit("the text is too short: it needs a paragraph of two tokens or more")
    choose = random.Random(0).choices

    def micro_batch():
        batch = tokenizer.pad({"input_ids": choose(rows, k=ROWS)}, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    return [[micro_batch() for _ in range(MICRO_BATCHES)] for _ in range(count)]


def labels_of(ids, mask):
    return ids.masked_fill(mask == 0, -100)


def next_token_loss(logits, labels):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def train(part, client, index, args, steps):
    """Yields each step's loss, which is None except on the last stage."""
    stage = Stage(part, client, index, args.stages, loss_fn=next_token_loss, schedule=args.schedule, seed=0)
    optimizer = torch.optim.AdamW(part.parameters(), lr=LEARNING_RATE)
    for batches in steps:
        optimizer.zero_grad()
        loss = stage.step(batches, [labels_of(*each) for each in batches]) if index == 0 else stage.step()
        if part.tied is None:
            stage.all_reduce(None)
        else:  # the embedding and the head are one weight, with a copy at each end
            part.tied.grad = stage.all_reduce(part.tied.grad)
        stage.clip_grad_norm_(MAX_NORM)
        optimizer.step()
        yield loss


def earlier_stage(address, index, args, threads):
    torch.set_num_threads(threads)
    with tl.GroupClient(address, name=f"stage{index}") as client:
        part = Part(load_model(args), index, args.stages)
        list(train(part, client, index, args, client.recv("data") if index == 0 else range(args.steps)))
        client.send(f"weights/{index}", part.state_dict())


def train_unsplit(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for batches in steps:
        optimizer.zero_grad()
        losses = [model(ids, attention_mask=mask, labels=labels_of(ids, mask)).loss for ids, mask in batches]
        (loss := torch.stack(losses).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        yield loss.item()


def check(args, steps, losses):
    unsplit = load_model(args)
    expected = list(tqdm(train_unsplit(unsplit, steps), "unsplit", len(steps), unit="step"))
    difference = (torch.tensor(losses) - torch.tensor(expected)).abs().max()
    print(f"largest difference from the unsplit model's losses: {difference:.1e}")
    if not difference <= TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own help topics)")
    parser.add_argument("--stages", type=int, default=2, choices=range(2, BLOCKS + 1))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--schedule", default="1f1b", choices=["1f1b", "gpipe"])
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="the checkpoint's folder")
    parser.add_argument("--check", action="store_true", help="turn dropout off, and compare with the unsplit model")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
        args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    return args, text


def main():
    args, text = parse_arguments()
    model, tokenizer = load_model(args), transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    steps = make_steps(text, tokenizer, args.steps)
    last, threads = args.stages - 1, max(torch.get_num_threads() // args.stages, 1)
    torch.set_num_threads(threads)

    # This process is the last stage. It keeps the whole model, to gather the checkpoint into.
    with tl.GroupServer() as server, tl.GroupClient(server.address, name=f"stage{last}") as client:
        spawn = multiprocessing.get_context("spawn").Process
        others = [
            spawn(target=earlier_stage, args=(server.address, i, args, threads), daemon=True) for i in range(last)
        ]
        for process in others:
            process.start()
        client.send("data", steps)
        losses = []
        training = train(Part(model, last, args.stages), client, last, args, steps)
        for loss in (bar := tqdm(training, "pipeline", args.steps, unit="step")):
            losses.append(loss.item())
            bar.set_postfix(loss=f"{loss:.4f}")
        for index, process in enumerate(others):
            client.recv(f"weights/{index}", out=Part(model, index, args.stages).state_dict())
            process.join()

    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"loss: {losses[0]:.4f} at the first step, {losses[-1]:.4f} at the last")
    print(f"saved to {args.output}; load it with AutoModelForCausalLM.from_pretrained")
    if args.check:
        check(args, steps, losses)


if __name__ == "__main__":
    main()
