"""Serve a split chat model to several clients, which get their answers as they are written and may cancel them.

    torchrun --nproc-per-node 2 examples/chat_server.py

Here the clients are threads beside the first stage. Each has a `GroupClient` of its own, so they could as well be
programs on other hosts.
"""

import argparse
import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tensorlink as tl
from tensorlink.pipeline import split

QUESTIONS = ["What is the capital of France?", "Tell me a long story.", "Name three primary colours."]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
parser.add_argument("--tokens", type=int, default=60, help="the most in one answer")
args = parser.parse_args()


class Answer(TextStreamer):
    """Sends the text to the client on the request's own key."""

    def __init__(self, client, key, tokenizer):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.client, self.key, self.cancelled = client, key, threading.Event()

    def on_finalized_text(self, text, stream_end=False):
        if text:
            self.client.send(self.key, ("text", text))

    def should_stop(self, tokens, scores):
        return torch.full((len(tokens),), self.cancelled.is_set())


def next_request(client):
    while True:
        with contextlib.suppress(tl.PeerLost):  # clients come and go
            return client.recv("chat", timeout=float("inf"))


def serve(stage, tokenizer, client):
    """Takes requests until it is told to stop. Each gets a thread, and their passes overlap."""
    answers = {}

    def respond(answer, question):
        try:
            chat = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            options = {"streamer": answer, "stopping_criteria": [answer.should_stop], "do_sample": False}
            stage.generate(**prompt.to(stage.device), max_new_tokens=args.tokens, **options)
            ending = "cancelled" if answer.cancelled.is_set() else "done"
        except Exception as error:  # it is this request's alone
            ending = f"failed: {error}"
        del answers[answer.key]
        client.send(answer.key, ("end", ending))

    with ThreadPoolExecutor(8) as pool:
        for kind, key, question in iter(lambda: next_request(client), "stop"):
            if kind == "ask":
                answers[key] = Answer(client, key, tokenizer)
                pool.submit(respond, answers[key], question)
            elif answer := answers.get(key):
                answer.cancelled.set()


def ask(address, name, question):
    """A client. It loses patience with a story after five words."""
    with tl.GroupClient(address, name=name) as client:
        key, words = f"chat/{uuid.uuid4()}", []
        client.send("chat", ("ask", key, question))
        while (piece := client.recv(key))[0] == "text":
            words.append(piece[1])
            print(f"{name} < {piece[1]!r}\n", end="", flush=True)
            if "story" in question and len(words) == 5:
                client.send("chat", ("cancel", key, None))
    return f"{name} asked {question!r}, and got {''.join(words)!r} ({piece[1]})"


tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

with tl.GroupClient() as job:
    stage = split(model, job, balance="compute")
    with stage.serving():  # the later stages have nothing else to do, and stay here until the first leaves
        if stage.index == 0:
            # The clients meet at a server of their own, so that none of them can disturb the stages.
            with tl.GroupServer() as desk, tl.GroupClient(desk.address) as front, ThreadPoolExecutor() as threads:
                server = threads.submit(serve, stage, tokenizer, front)
                try:
                    clients = [threads.submit(ask, desk.address, f"client{n}", q) for n, q in enumerate(QUESTIONS)]
                    print(*(each.result() for each in clients), sep="\n")
                finally:
                    front.send("chat", "stop")
                server.result()
